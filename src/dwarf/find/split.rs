//! Split DWARF: finds the `.dwo` file or the part of a `.dwp` package that completes a skeleton unit.

use super::search::{Hunt, relative};
use crate::dwarf::Module;
use crate::dwarf::elf::file::Elf;
use crate::dwarf::read::info::read_sections;
use crate::dwarf::read::unit::{Links, Package, Store, Unit, reader};
use gimli::{DwoId, SectionId};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

#[derive(Default)]
pub struct Splits {
    packages: OnceLock<Vec<&'static Package>>,
}

impl Splits {
    /// `None` if the unit is no skeleton, or its other half is missing.
    pub fn find(&self, module: &Module, skeleton: &'static Unit) -> Option<&'static Unit> {
        let id = skeleton.raw.dwo_id?;
        let packaged = self
            .packages
            .get_or_init(|| packages(module))
            .iter()
            .find_map(|&package| {
                let dwarf = package.find_cu(id, &skeleton.store.dwarf).ok()??;
                unit_with(
                    id,
                    dwarf,
                    Links {
                        skeleton: Some(skeleton),
                        package: Some(package),
                        alternate: None,
                    },
                )
            });
        packaged.or_else(|| from_object(module, skeleton, id))
    }
}

fn unit_with(
    id: DwoId,
    dwarf: gimli::Dwarf<crate::dwarf::Reader>,
    links: Links,
) -> Option<&'static Unit> {
    Store::new(Arc::new(dwarf), links)
        .units()
        .find(|unit| unit.raw.dwo_id == Some(id))
}

fn packages(module: &Module) -> Vec<&'static Package> {
    let beside = [
        Some(module.path()),
        module.debug_elf().ok().map(|elf| &*elf.path),
    ]
    .into_iter()
    .flatten();
    let mut paths: Vec<PathBuf> = beside
        .map(|path| path.with_added_extension("dwp"))
        .collect();
    let name = paths[0].file_name().unwrap_or_default().to_owned();
    paths.extend(
        module
            .shared
            .search
            .debug_dirs
            .iter()
            .map(|folder| folder.join(&name)),
    );
    let mut hunt = Hunt::new(module, |elf: Elf| {
        let section = |id: SectionId| {
            Ok(reader(
                id.dwo_name()
                    .map_or(Ok(&[][..]), |name| elf.section(name))?,
            ))
        };
        let package = Package::load::<_, Box<dyn std::error::Error>>(section, reader(&[]));
        let package = package.inspect_err(|error| {
            module.warn(format_args!("cannot read {}: {error}", elf.path.display()))
        });
        Ok(&*Box::leak(Box::new(
            package.map_err(|error| error.to_string())?,
        )))
    });
    paths
        .into_iter()
        .filter_map(|path| hunt.among([path]))
        .collect()
}

fn from_object(module: &Module, skeleton: &'static Unit, id: DwoId) -> Option<&'static Unit> {
    let name = skeleton
        .gimli()
        .attr_string(skeleton.raw.dwo_name().ok()??)
        .ok()?;
    let as_path = |text: crate::dwarf::Reader| {
        Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.slice()))
    };
    let name = as_path(name);
    let mut paths = vec![
        skeleton
            .raw
            .comp_dir
            .map_or(Path::new(""), as_path)
            .join(name),
    ];
    let folders = module
        .shared
        .search
        .debug_dirs
        .iter()
        .map(PathBuf::as_path)
        .chain(module.path().parent());
    let tails = [relative(name), Path::new(name.file_name()?)];
    paths.extend(folders.flat_map(|folder| tails.map(|tail| folder.join(tail))));
    let mut hunt = Hunt::new(module, |elf: Elf| {
        let mut dwarf =
            read_sections(&elf, SectionId::dwo_name).map_err(|error| error.to_string())?;
        dwarf.make_dwo(&skeleton.store.dwarf);
        unit_with(
            id,
            dwarf,
            Links {
                skeleton: Some(skeleton),
                ..Links::default()
            },
        )
        .ok_or("stale: it is from another build".to_owned())
    });
    let found = hunt.among(paths);
    if let (None, Some(first)) = (found, hunt.tried.first()) {
        module.warn(format_args!(
            "split debug info {} is missing ({}), so that unit has lines but no variables; name its folder with --debug-dir",
            first.place, first.outcome
        ));
    }
    found
}
