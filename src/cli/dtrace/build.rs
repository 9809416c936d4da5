//! `dtrace -h` and `dtrace -G`: static probes for a C or C++ program.
//!
//! A probe is a `nop`, and an ELF note that gives its address, its name and where its arguments are.
//! The header writes both itself, so it needs no other. Each probe also has a *semaphore*, which a
//! tracer raises, and which the macro `_ENABLED()` reads. The object file defines the semaphores. The
//! header defines them too, weakly, so that a program links without the object.

use crate::arch;

use crate::cli::common::fail;
use crate::script::{DRequest, ProviderDefinition, SourceMap, read_providers};
use object::elf;
use std::fmt::Write as _;

use std::path::Path;

/// An instruction of inline assembler can have 30 operands, and readers of the notes expect no more
/// than this many.
const MAX_ARGUMENTS: usize = 12;

const SEMAPHORE_BYTES: usize = 2;

/// What a header has once, whatever its providers. The note is of version 3, and `.stapsdt.base` lets
/// a reader notice that the file was moved after linking.
const SHARED_MACROS: &str = r#"#ifndef STEPDIFF_PROBE_NOTE
#define STEPDIFF_PROBE_NOTE(provider, name, arguments) \
    "771: nop\n" \
    ".pushsection .note.stapsdt, \"?\", \"note\"\n" \
    ".balign 4\n" \
    ".4byte 773f - 772f, 775f - 774f, 3\n" \
    "772: .asciz \"stapsdt\"\n" \
    "773: .balign 4\n" \
    "774: .8byte 771b, _.stapsdt.base, " provider "_" name "_semaphore\n" \
    ".asciz \"" provider "\", \"" name "\", \"" arguments "\"\n" \
    "775: .balign 4\n" \
    ".popsection\n" \
    ".ifndef _.stapsdt.base\n" \
    ".pushsection .stapsdt.base, \"aG\", \"progbits\", .stapsdt.base, comdat\n" \
    ".weak _.stapsdt.base\n" \
    ".hidden _.stapsdt.base\n" \
    "_.stapsdt.base: .space 1\n" \
    ".size _.stapsdt.base, 1\n" \
    ".popsection\n" \
    ".endif\n"
#define STEPDIFF_PROBE_SEMAPHORE \
    __attribute__((weak, used, visibility("hidden"), section(".probes"))) volatile unsigned short
#endif
"#;

/// Writes the header, or else the object. By default it goes to the working directory, under the name
/// of the first source.
pub fn run(request: &DRequest, makes_header: bool, output: Option<&Path>) -> u8 {
    let sources = SourceMap::default();
    let providers = match read_providers(request, &sources) {
        Ok(providers) => providers,
        Err(error) => {
            sources.report(&error);
            return 1;
        }
    };
    for provider in &providers {
        if let Some(probe) = provider
            .probes
            .iter()
            .find(|probe| probe.arguments.len() > MAX_ARGUMENTS)
        {
            let name = &probe.name;
            return fail(
                format_args!(
                    "the probe {name} has more than {MAX_ARGUMENTS} arguments; pass a structure"
                ),
                1,
            );
        }
    }
    let (contents, extension) = match makes_header {
        true => (header(&providers).into_bytes(), "h"),
        false => (object(&providers), "o"),
    };
    let default = Path::new(
        Path::new(&request.sources[0].name)
            .file_name()
            .unwrap_or_default(),
    )
    .with_extension(extension);
    let path = output.unwrap_or(&default);
    // As from a compiler, and unlike a trace, the file is for anybody to read.
    match std::fs::write(path, contents) {
        Ok(()) => 0,
        Err(error) => fail(format_args!("cannot write {}: {error}", path.display()), 1),
    }
}

fn semaphore(provider: &str, probe: &str) -> String {
    format!("{provider}_{probe}_semaphore")
}

fn header(providers: &[ProviderDefinition]) -> String {
    let guard = format!(
        "STEPDIFF_PROVIDER_{}_H",
        providers
            .iter()
            .map(|it| &*it.name)
            .collect::<Vec<_>>()
            .join("_")
            .to_uppercase()
    );
    let mut text = format!(
        "/* Made by `stepdiff dtrace -h`. Do not edit. */\n\n#ifndef {guard}\n#define {guard}\n\n{SHARED_MACROS}"
    );
    text += "\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n";
    for provider in providers {
        for probe in &provider.probes {
            let macro_name = format!("{}_{}", provider.name, probe.name)
                .replace("__", "_")
                .to_uppercase();
            let semaphore = semaphore(&provider.name, &probe.name);
            let (mut parameters, mut places, mut operands) = (Vec::new(), Vec::new(), Vec::new());
            for (index, words) in probe.arguments.iter().enumerate() {
                // Each is widened to 8 bytes, and a negative size says that it has a sign.
                let has_no_sign = words.iter().any(|word| {
                    word == "*"
                        || word == "size_t"
                        || word.starts_with("uint")
                        || word == "unsigned"
                });
                parameters.push(format!("arg{index}"));
                places.push(format!("{}8@%{index}", if has_no_sign { "" } else { "-" }));
                operands.push(format!("\"nor\"((long)(arg{index}))"));
            }
            // The clobber has the compiler finish writing what an argument points to.
            let clobbers = if operands.is_empty() {
                ""
            } else {
                " : \"memory\""
            };
            // Writing to a string cannot fail.
            let _ = write!(
                text,
                "\nSTEPDIFF_PROBE_SEMAPHORE {semaphore};\n\
                 #define {macro_name}_ENABLED() __builtin_expect({semaphore}, 0)\n\
                 #define {macro_name}({}) \\\n    \
                 __asm__ __volatile__(STEPDIFF_PROBE_NOTE(\"{}\", \"{}\", \"{}\") : : {}{clobbers})\n",
                parameters.join(", "),
                provider.name,
                probe.name,
                places.join(" "),
                operands.join(", "),
            );
        }
    }
    text + "\n#ifdef __cplusplus\n}\n#endif\n\n#endif\n"
}

/// One section of the object file.
struct Section {
    name: &'static str,
    kind: u32,
    flags: u64,
    contents: Vec<u8>,
}

/// Appends each number in so many bytes, the lowest first.
fn put(out: &mut Vec<u8>, fields: &[(u64, usize)]) {
    for &(value, bytes) in fields {
        out.extend_from_slice(&value.to_le_bytes()[..bytes]);
    }
}

/// A relocatable ELF file that has the semaphores, and nothing else.
fn object(providers: &[ProviderDefinition]) -> Vec<u8> {
    const FILE_HEADER_BYTES: u64 = 64;
    const SECTION_HEADER_BYTES: u64 = 64;
    const SYMBOL_BYTES: u64 = 24;
    const ALIGNMENT: usize = 8;
    // Sections count from 1, and so do symbols.
    const PROBES_SECTION: u64 = 1;
    const STRINGS_SECTION: u64 = 4;

    let mut strings = vec![0];
    let mut add_string = |name: &str| {
        let offset = strings.len() as u64;
        strings.extend(name.bytes().chain([0]));
        offset
    };
    let mut symbols = vec![0; SYMBOL_BYTES as usize];
    let mut semaphores = Vec::new();
    for provider in providers {
        for probe in &provider.probes {
            let name = add_string(&semaphore(&provider.name, &probe.name));
            let kind = u64::from(elf::STB_GLOBAL.0 << 4 | elf::STT_OBJECT.0);
            put(
                &mut symbols,
                &[
                    (name, 4),
                    (kind, 1),
                    (elf::STV_HIDDEN.0.into(), 1),
                    (PROBES_SECTION, 2),
                ],
            );
            put(
                &mut symbols,
                &[(semaphores.len() as u64, 8), (SEMAPHORE_BYTES as u64, 8)],
            );
            semaphores.extend([0; SEMAPHORE_BYTES]);
        }
    }
    let section = |name, kind: elf::SectionType, flags, contents| Section {
        name,
        kind: kind.0,
        flags,
        contents,
    };
    let mut sections = [
        section(
            ".probes",
            elf::SHT_PROGBITS,
            elf::SHF_ALLOC.0 | elf::SHF_WRITE.0,
            semaphores,
        ),
        // Without this the linker would make the program's stack executable.
        section(".note.GNU-stack", elf::SHT_PROGBITS, 0, Vec::new()),
        section(".symtab", elf::SHT_SYMTAB, 0, symbols),
        section(".strtab", elf::SHT_STRTAB, 0, Vec::new()),
    ];
    let names = sections.each_ref().map(|section| add_string(section.name));
    sections[STRINGS_SECTION as usize - 1].contents = strings;

    let mut body = Vec::new();
    let mut headers = vec![0; SECTION_HEADER_BYTES as usize];
    for (section, name) in sections.iter().zip(names) {
        // A table of symbols names its strings, and its first symbol that is not local.
        let (link, info, entry_bytes) = if section.name == ".symtab" {
            (STRINGS_SECTION, 1, SYMBOL_BYTES)
        } else {
            (0, 0, 0)
        };
        let offset = FILE_HEADER_BYTES + body.len() as u64;
        put(
            &mut headers,
            &[
                (name, 4),
                (section.kind.into(), 4),
                (section.flags, 8),
                (0, 8),
                (offset, 8),
            ],
        );
        put(
            &mut headers,
            &[
                (section.contents.len() as u64, 8),
                (link, 4),
                (info, 4),
                (ALIGNMENT as u64, 8),
                (entry_bytes, 8),
            ],
        );
        body.extend_from_slice(&section.contents);
        body.resize(body.len().next_multiple_of(ALIGNMENT), 0);
    }

    // The identification: 64 bits, little-endian, version 1.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    put(
        &mut file,
        &[
            (elf::ET_REL.0.into(), 2),
            (arch::ELF_MACHINE.0.into(), 2),
            (1, 4),
        ],
    );
    // It has no entry and no program headers, and its section headers follow the body.
    put(
        &mut file,
        &[
            (0, 8),
            (0, 8),
            (FILE_HEADER_BYTES + body.len() as u64, 8),
            (0, 4),
        ],
    );
    put(&mut file, &[(FILE_HEADER_BYTES, 2), (0, 2), (0, 2)]);
    put(
        &mut file,
        &[
            (SECTION_HEADER_BYTES, 2),
            (sections.len() as u64 + 1, 2),
            (STRINGS_SECTION, 2),
        ],
    );
    [file, body, headers].concat()
}
