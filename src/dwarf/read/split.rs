//! Split DWARF: finds the `.dwo` file, or the part of a `.dwp` package, that completes a skeleton
//! unit.

use super::sections::read_split_sections;
use super::unit::{DwarfFile, ExternalLinks, Package, Unit};
use crate::dwarf::elf::binary::ElfBinary;
use crate::dwarf::elf::file::{ElfFile, Reader, reader};
use crate::dwarf::elf::section::StoredSection;
use crate::dwarf::find::locator::{CandidateSearch, Locator};
use crate::dwarf::find::root::relative;
use gimli::{DwoId, SectionId};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// The split units of one module.
#[derive(Default)]
pub struct SplitUnits {
    packages: OnceLock<Vec<&'static Package>>,
}

impl SplitUnits {
    /// `None` if the unit is no skeleton, or its other half is missing.
    pub fn find(
        &self,
        binary: &ElfBinary,
        locator: &Locator,
        skeleton: &'static Unit,
    ) -> Option<&'static Unit> {
        let id = skeleton.raw.dwo_id?;
        for &package in self.packages.get_or_init(|| find_packages(binary, locator)) {
            if let Ok(Some(dwarf)) = package.find_cu(id, &skeleton.dwarf_file.dwarf)
                && let Some(unit) = split_unit(id, dwarf, skeleton, Some(package))
            {
                return Some(unit);
            }
        }
        find_object(binary, locator, skeleton, id)
    }
}

fn split_unit(
    id: DwoId,
    dwarf: gimli::Dwarf<Reader>,
    skeleton: &'static Unit,
    package: Option<&'static Package>,
) -> Option<&'static Unit> {
    let links = ExternalLinks {
        alternate: None,
        skeleton: Some(skeleton),
        package,
    };
    DwarfFile::new(Arc::new(dwarf), links)
        .units()
        .find(|unit| unit.raw.dwo_id == Some(id))
}

/// Nothing shows which program a package belongs to, so all are kept, and asked for units by id.
fn find_packages(binary: &ElfBinary, locator: &Locator) -> Vec<&'static Package> {
    let beside = binary.path().with_added_extension("dwp");
    let mut paths = vec![beside.clone()];
    if let Ok(elf) = binary.dwarf_file() {
        paths.push(elf.path().with_added_extension("dwp"));
    }
    for folder in &locator.search().debug_dirs {
        paths.push(folder.join(beside.file_name().unwrap_or_default()));
    }
    let mut search = CandidateSearch::new(locator, |elf: ElfFile, file: &File| {
        read_package(&elf, file).map_err(|error| {
            binary.warnings().add(format_args!(
                "cannot read {}: {error}",
                elf.path().display()
            ));
            error.to_string()
        })
    });
    paths.iter().filter_map(|path| search.at(path)).collect()
}

fn read_package(
    elf: &ElfFile,
    file: &File,
) -> Result<&'static Package, Box<dyn std::error::Error>> {
    let section = |id: SectionId| match id.dwo_name() {
        Some(name) => Ok(reader(StoredSection::find(elf, name, Some(file))?.load()?)),
        None => Ok(reader(&[])),
    };
    let package = Package::load::<_, Box<dyn std::error::Error>>(section, reader(&[]))?;
    Ok(Box::leak(Box::new(package)))
}

fn find_object(
    binary: &ElfBinary,
    locator: &Locator,
    skeleton: &'static Unit,
    id: DwoId,
) -> Option<&'static Unit> {
    let name = as_path(
        skeleton
            .gimli()
            .attr_string(skeleton.raw.dwo_name().ok()??)
            .ok()?,
    );
    let compile_dir = skeleton.raw.comp_dir.map_or(Path::new(""), as_path);
    let mut paths = vec![compile_dir.join(name)];
    let given = locator.search().debug_dirs.iter().map(PathBuf::as_path);
    for folder in given.chain(binary.path().parent()) {
        paths.push(folder.join(relative(name)));
        paths.push(folder.join(name.file_name()?));
    }
    let mut search = CandidateSearch::new(locator, |elf: ElfFile, file: &File| {
        let mut dwarf = read_split_sections(&elf, file).map_err(|error| error.to_string())?;
        dwarf.make_dwo(&skeleton.dwarf_file.dwarf);
        split_unit(id, dwarf, skeleton, None).ok_or("stale: it is from another build".to_owned())
    });
    let found = search.among(&paths);
    if found.is_none()
        && let Some(first) = search.tried.first()
    {
        binary.warnings().add(format_args!(
            "split debug info {} is missing ({}), so that unit has lines but no variables; \
             name its folder with --debug-dir",
            first.place, first.outcome
        ));
    }
    found
}

fn as_path(text: Reader) -> &'static Path {
    Path::new(OsStr::from_bytes(text.slice()))
}
