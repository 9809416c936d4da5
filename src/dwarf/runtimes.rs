//! Which libraries belong to a language's runtime, and are traced only on request.

/// How the names of the dynamic loaders begin.
const LOADERS: &[&str] = &["ld-linux", "ld-musl"];
/// How the names of the C, C++ and Fortran runtimes begin.
const RUNTIMES: &[&str] = &[
    "libc.so",
    "libc-2.",
    "libc.musl",
    "libm.so",
    "libmvec.so",
    "libdl.so",
    "librt.so",
    "libpthread.so",
    "libutil.so",
    "libanl.so",
    "libresolv.so",
    "libnss_files.so",
    "libnss_dns.so",
    "libnss_compat.so",
    "libgcc_s.so",
    "libatomic.so",
    "libgomp.so",
    "libstdc++.so",
    "libc++.so",
    "libc++abi.so",
    "libgfortran.so",
    "libquadmath.so",
    "libasan.so",
    "liblsan.so",
    "libtsan.so",
    "libubsan.so",
];

/// Whether a library of this file name or soname is a dynamic loader or a language's runtime.
pub fn is_runtime_name(name: &str) -> bool {
    is_loader_name(name) || RUNTIMES.iter().any(|start| name.starts_with(start))
}

pub fn is_loader_name(name: &str) -> bool {
    LOADERS.iter().any(|start| name.starts_with(start))
}
