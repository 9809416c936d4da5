//! A process's confinement, as `/proc` shows it.

use crate::base::procfs::{self, ThreadStatus};
use crate::trace::context::{Confinement, Namespace, ROOT_DIRECTORY};
use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use xxhash_rust::xxh3::Xxh3;

/// The namespaces that limit what a process can act on. With each is the id of the machine's own,
/// where every kernel uses the same (`PROC_*_INIT_INO` in the kernel's `proc_ns.h`).
const NAMESPACES: [(&str, Option<u64>); 8] = [
    (ROOT_DIRECTORY, None),
    ("mnt", None),
    ("net", None),
    ("ipc", Some(0xEFFF_FFFF)),
    ("uts", Some(0xEFFF_FFFE)),
    ("user", Some(0xEFFF_FFFD)),
    ("pid", Some(0xEFFF_FFFC)),
    ("cgroup", Some(0xEFFF_FFFB)),
];

/// What does not change while we run.
struct Machine {
    boot: String,
    /// The set of the capabilities that this kernel knows.
    capabilities: u64,
    /// The ids of the machine's own namespaces, where we can tell them.
    initial: BTreeMap<&'static str, u64>,
    ours: BTreeMap<&'static str, u64>,
    are_our_mounts_private: Option<bool>,
}

static MACHINE: LazyLock<Machine> = LazyLock::new(|| {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/kernel/{name}"));
    let last_capability = setting("cap_last_cap")
        .ok()
        .and_then(|text| text.trim().parse::<u32>().ok());
    // Only root may look at the namespaces of process 1.
    let mut initial = namespace_ids(1);
    for (kind, fixed_id) in NAMESPACES {
        if let Some(id) = fixed_id {
            initial.insert(kind, id);
        }
    }
    Machine {
        boot: setting("random/boot_id").unwrap_or_default().trim().into(),
        capabilities: u64::MAX >> 63u32.saturating_sub(last_capability.unwrap_or(63)),
        initial,
        ours: namespace_ids(std::process::id() as i32),
        are_our_mounts_private: are_our_mounts_private(),
    }
});

/// Anyone may read the table of mounts of process 1, and no two namespaces share the id of a mount.
/// `None` if that process is hidden from us.
fn are_our_mounts_private() -> Option<bool> {
    let initial = procfs::file_systems(1);
    let ours = procfs::file_systems(std::process::id() as i32);
    if initial.is_empty() {
        return None;
    }
    let is_shared = |id| initial.iter().any(|mount| mount.mount_id == id);
    Some(!ours.iter().any(|mount| is_shared(mount.mount_id)))
}

pub(super) fn confinement(pid: i32, status: &ThreadStatus) -> Confinement {
    let mut namespaces = BTreeMap::new();
    for (kind, id) in namespace_ids(pid) {
        let private = match MACHINE.initial.get(kind) {
            Some(&initial) => Some(id != initial),
            None if MACHINE.ours.get(kind) != Some(&id) => Some(true),
            None if kind == "mnt" => MACHINE.are_our_mounts_private,
            None => None,
        };
        namespaces.insert(kind.to_owned(), Namespace { id, private });
    }
    let mut mounts = None;
    if namespaces.values().any(|it| it.private == Some(true)) {
        mounts = Some(hash_of_mounts(pid));
    }

    // Before Linux 5.9 the kernel tells only whether there is a filter.
    let has_filter = status.seccomp.is_some_and(|mode| mode != 0);
    let filters = procfs::status_field(pid, "Seccomp_filters").and_then(|it| it.parse().ok());

    // Another user has no capabilities to begin with, but may gain those of the bounding set.
    let mut capabilities = status.capbnd.unwrap_or(u64::MAX);
    if status.euid == 0 {
        capabilities &= status.capprm;
    }
    Confinement {
        boot: MACHINE.boot.clone(),
        namespaces,
        mounts,
        seccomp_filters: filters.unwrap_or(has_filter.into()),
        no_new_privileges: status.nonewprivs == Some(1),
        withheld_capabilities: MACHINE.capabilities & !capabilities,
    }
}

/// Leaves out those that we may not look at, and those that the kernel lacks.
fn namespace_ids(pid: i32) -> BTreeMap<&'static str, u64> {
    let mut ids = BTreeMap::new();
    for (kind, _) in NAMESPACES {
        if kind == ROOT_DIRECTORY {
            if let Ok(root) = fs::metadata(procfs::path(pid, "root")) {
                ids.insert(kind, root.dev().rotate_left(32) ^ root.ino());
            }
        } else if let Ok(namespace) = fs::metadata(procfs::path(pid, &format!("ns/{kind}"))) {
            ids.insert(kind, namespace.ino());
        }
    }
    ids
}

/// Covers what is mounted where and how, but not the numbers that each new mount is given.
fn hash_of_mounts(pid: i32) -> u64 {
    /// The mount's id, its parent's id and its device come first in a line of `mountinfo`.
    const NUMBERS: usize = 3;
    /// Then come the folder within the file system, the mount point and the mount's options.
    const PLACE: usize = 3;
    /// After a dash come the type of the file system and its source.
    const SOURCE: usize = 2;

    let mut hash = Xxh3::new();
    let root = fs::read_link(procfs::path(pid, "root")).unwrap_or_default();
    hash.update(root.as_os_str().as_bytes());
    let table = fs::read(procfs::path(pid, "mountinfo")).unwrap_or_default();
    for line in table.split(|&byte| byte == b'\n') {
        let fields = line.split(|&byte| byte == b' ');
        let place = fields.clone().skip(NUMBERS).take(PLACE);
        let source = fields
            .skip_while(|field| *field != b"-")
            .skip(1)
            .take(SOURCE);
        for field in place.chain(source) {
            hash.update(b" ");
            hash.update(field);
        }
    }
    hash.digest()
}
