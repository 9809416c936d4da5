//! The arguments of static probes.

use super::{compiler, not_installed, output_of};
use crate::support::{Scratch, installed};
use crate::{require, test_each};

fn arguments_have_their_sizes_and_signs(build: &str) {
    let header = std::path::Path::new("/usr/include/x86_64-linux-gnu/sys/sdt.h");
    require!(header.exists(), "systemtap-sdt-dev is not installed");
    require!(installed(compiler(build)), &not_installed(build));
    let scratch = Scratch::new();
    scratch.build(build, "values/marks.c", "program");
    let script = r#"probe process.mark("all") { println($$parms$, " ", $arg2 * 2) }"#;
    assert_eq!(
        output_of(&scratch, script),
        "$arg1=20 $arg2=-2 $arg3=0.25 $arg4=-5 $arg5=99 $arg6=30 $arg7=65535 $arg8=6 -4\n"
    );
}

test_each!(arguments_have_their_sizes_and_signs {
    gcc("gcc -O0"),
    gcc_optimised("gcc -O2"),
    gcc_fixed_addresses("gcc -O2 -fno-pie -no-pie -g0"),
    intel("gcc -O0 -masm=intel"),
    intel_optimised("gcc -O2 -masm=intel"),
    intel_fixed_addresses("gcc -O2 -masm=intel -fno-pie -no-pie"),
});
