//! Groups places into sites, for the recorder and for scripts.
//!
//! Adding a module only sorts and numbers its sites, because a program can have 200,000 of them and
//! a run hits a fraction. Control flow, guards and source text are looked up when a site is first
//! asked about.

use super::observer::Armed;
use super::source::Sources;
use crate::base::{LinkAddr, hex};
use crate::dwarf::{Function, Module, Place, PlaceKind};
use crate::trace::raw::SiteId;
use crate::trace::{Probe, ProbeKind, Site, SiteShape};
use std::{ops::Range, sync::Arc};

/// The `group` of a site whose id was only reserved.
const NO_GROUP: u32 = u32::MAX;

/// The sites of one call to `Catalog::add`, in rising order of address.
struct ModuleSites<T> {
    module: Arc<Module>,
    path: Arc<str>,
    build_id: Option<Arc<str>>,
    places: Vec<(Place, T)>,
    sites: Range<usize>,
}

struct SiteRecord {
    addr: LinkAddr,
    /// An index into `Catalog::modules`.
    group: u32,
    places: Range<u32>,
    /// A guard names it.
    is_guard: bool,
    /// It is an entry that some place needs.
    starts_frame: bool,
    shape: Option<SiteShape>,
}

/// `T` is the client's tag on a place: which handler it runs, say.
pub struct Catalog<T> {
    modules: Vec<ModuleSites<T>>,
    sites: Vec<SiteRecord>,
    sources: Sources,
}

impl<T> Default for Catalog<T> {
    fn default() -> Catalog<T> {
        Catalog {
            modules: Vec::new(),
            sites: Vec::new(),
            sources: Sources::default(),
        }
    }
}

impl<T> Catalog<T> {
    /// Makes new sites of `places`, which keep their order within an address.
    ///
    /// It adds `internal` sites, which have no places, for guards and at the entry of the function
    /// around each place that `needs_entry`. An entry gives exact frames, and the values that the
    /// parameters had. The result also serves other processes that map the module.
    pub fn add(
        &mut self,
        module: &Arc<Module>,
        mut places: Vec<(Place, T)>,
        needs_entry: impl Fn(&Place, &T) -> bool,
    ) -> Vec<Armed> {
        places.sort_by_key(|(place, _)| place.addr);
        let mut guards = Vec::new();
        let mut function_entries = Vec::new();
        let mut addresses = Vec::new();
        for (place, tag) in &places {
            addresses.push(place.addr);
            if let Some(guard) = &place.guard {
                guards.extend(&guard.quiet_after);
                guards.extend(&guard.fires_after);
            }
            if needs_entry(place, tag) {
                function_entries.push(body(module, place));
            }
        }
        sort_distinct(&mut guards);
        sort_distinct(&mut function_entries);
        addresses.extend(&guards);
        addresses.extend(&function_entries);
        sort_distinct(&mut addresses);

        let first_site = self.sites.len();
        let mut next_place = 0;
        let mut armed = Vec::new();
        for addr in addresses {
            let first_place = next_place;
            let mut semaphore = None;
            while let Some((place, _)) = places.get(next_place)
                && place.addr == addr
            {
                if let PlaceKind::Mark(mark) = &place.kind {
                    semaphore = semaphore.or(mark.semaphore);
                }
                next_place += 1;
            }
            armed.push(Armed {
                site: SiteId(self.sites.len() as u32),
                addr,
                semaphore,
                stopping: false,
                internal: first_place == next_place,
            });
            self.sites.push(SiteRecord {
                addr,
                group: self.modules.len() as u32,
                places: first_place as u32..next_place as u32,
                is_guard: guards.binary_search(&addr).is_ok(),
                starts_frame: function_entries.binary_search(&addr).is_ok(),
                shape: None,
            });
        }
        self.modules.push(ModuleSites {
            module: module.clone(),
            path: module.path().to_string_lossy().into(),
            build_id: build_id(module).map(Arc::from),
            places,
            sites: first_site..self.sites.len(),
        });
        armed
    }

    /// Takes an id for a site that is in no module, as a script's line is.
    pub fn reserve(&mut self) -> SiteId {
        self.sites.push(SiteRecord {
            addr: LinkAddr(0),
            group: NO_GROUP,
            places: 0..0,
            is_guard: false,
            starts_frame: false,
            shape: None,
        });
        SiteId(self.sites.len() as u32 - 1)
    }

    /// Whether `add` has made the site. The other methods take only such sites.
    #[inline]
    pub fn contains(&self, site: SiteId) -> bool {
        let record = self.sites.get(site.0 as usize);
        record.is_some_and(|record| record.group != NO_GROUP)
    }

    pub fn module(&self, site: SiteId) -> &Arc<Module> {
        &self.group(site).module
    }

    pub fn addr(&self, site: SiteId) -> LinkAddr {
        self.sites[site.0 as usize].addr
    }

    /// In firing order.
    pub fn places(&self, site: SiteId) -> &[(Place, T)] {
        let Range { start, end } = self.sites[site.0 as usize].places;
        &self.group(site).places[start as usize..end as usize]
    }

    /// Whether it would be a site even without places of its own.
    pub fn serves_others(&self, site: SiteId) -> bool {
        let entry = &self.sites[site.0 as usize];
        entry.is_guard || entry.starts_frame
    }

    /// For `Frames::step`. Where it has `entry`, the plan wants `Planner::entry_slot`.
    #[inline]
    pub fn shape(&mut self, site: SiteId) -> SiteShape {
        self.sites[site.0 as usize]
            .shape
            .unwrap_or_else(|| self.find_shape(site))
    }

    /// A place of `site` stays quiet if `FrameChange::previous` is one of these.
    pub fn quiet_after(&self, site: SiteId, place: &Place) -> Vec<SiteId> {
        let sites = self.group(site).sites.clone();
        let find = |addr| {
            self.sites[sites.clone()]
                .binary_search_by_key(addr, |entry| entry.addr)
                .ok()
        };
        let addresses = place.guard.iter().flat_map(|guard| &guard.quiet_after);
        addresses
            .filter_map(find)
            .map(|index| SiteId((sites.start + index) as u32))
            .collect()
    }

    /// With a probe for each place, and as yet no variables or slots.
    pub fn describe(&mut self, site: SiteId) -> Site {
        let SiteShape {
            body,
            entry,
            watched,
            returns,
        } = self.shape(site);
        let mut sources = std::mem::take(&mut self.sources);
        let probes = self
            .places(site)
            .iter()
            .map(|(place, _)| self.probe(site, place, &mut sources))
            .collect();
        self.sources = sources;
        let (group, addr) = (self.group(site), self.addr(site));
        let flow = group.module.flow_at(addr);
        Site {
            module: group.path.clone(),
            build_id: group.build_id.clone(),
            addr,
            body,
            entry,
            exit: returns,
            watched,
            order: flow.order,
            loops: flow.loops,
            probes,
            slots: Vec::new(),
            entry_slot: None,
        }
    }

    fn group(&self, site: SiteId) -> &ModuleSites<T> {
        &self.modules[self.sites[site.0 as usize].group as usize]
    }

    #[cold]
    fn find_shape(&mut self, site: SiteId) -> SiteShape {
        let (module, addr) = (self.module(site), self.addr(site));
        let places = || self.places(site).iter().map(|(place, _)| place);
        // The return of a call through the PLT is named after the stub, but lies in the caller.
        let is_after_stub = |place: &Place| {
            let stub = place
                .function
                .as_ref()
                .filter(|it| module.is_in_plt(it.entry));
            stub.is_some() && !module.is_in_plt(addr)
        };
        let mut own_places = places().filter(|place| !is_after_stub(place));
        let function = own_places.find_map(|place| place.function.as_deref());
        let body = body_around(module, function, addr);
        let entry = addr == body && module.flow_at(addr).entry;
        let is_row = places()
            .any(|place| matches!(place.kind, PlaceKind::Statement) || place.guard.is_some());
        let watched = entry || is_row || self.sites[site.0 as usize].is_guard;
        let returns = places().any(|place| match place.kind {
            PlaceKind::Return { tail_call } => tail_call || !is_after_stub(place),
            _ => false,
        });
        *self.sites[site.0 as usize].shape.insert(SiteShape {
            body,
            entry,
            watched,
            returns,
        })
    }

    fn probe(&self, site: SiteId, place: &Place, sources: &mut Sources) -> Probe {
        let (module, function) = (self.module(site), place.function.as_deref());
        let symbol = || module.symbol_at(place.addr).map(|symbol| &*symbol.name);
        let callers =
            std::iter::successors(function.and_then(caller), |(function, _)| caller(function));
        Probe {
            kind: match &place.kind {
                PlaceKind::Statement => ProbeKind::Statement,
                PlaceKind::Call | PlaceKind::Inline => ProbeKind::Call,
                &PlaceKind::Return { tail_call } => ProbeKind::Return { tail_call },
                PlaceKind::Mark(mark) => ProbeKind::Mark {
                    provider: mark.provider.clone(),
                    name: mark.name.clone(),
                },
            },
            language: None,
            function: function
                .map(|function| &*function.name)
                .or_else(symbol)
                .unwrap_or_default()
                .into(),
            linkage_name: function
                .and_then(|function| function.linkage_name.as_deref())
                .map(Arc::from),
            function_line: function.map_or(0, |function| function.line),
            inlined_into: callers
                .map(|(function, line)| (function.name.as_str().into(), line))
                .collect(),
            file: place.file.as_ref().map_or("", |file| &file.path).into(),
            line: place.line,
            column: place.column,
            discriminator: place.discriminator,
            text: sources.line(module, place),
            quiet_after: self.quiet_after(site, place),
            variables: Vec::new(),
            globals: Vec::new(),
        }
    }
}

/// A module's build id in hex, as traces have it.
pub fn build_id(module: &Module) -> Option<String> {
    module.build_id().map(hex)
}

fn caller(function: &Function) -> Option<(&Function, u32)> {
    function
        .inlined_into
        .as_ref()
        .map(|(caller, line)| (&**caller, *line))
}

/// The entry of the machine function that holds a place.
pub fn body(module: &Module, place: &Place) -> LinkAddr {
    body_around(module, place.function.as_deref(), place.addr)
}

fn body_around(module: &Module, function: Option<&Function>, addr: LinkAddr) -> LinkAddr {
    let outermost = std::iter::successors(function, |function| Some(caller(function)?.0)).last();
    outermost
        .map(|function| function.entry)
        .or_else(|| Some(module.body_at(addr)?.entry))
        .unwrap_or(addr)
}

fn sort_distinct(addresses: &mut Vec<LinkAddr>) {
    // The stable sort merges runs, and these come as a few long ones.
    addresses.sort();
    addresses.dedup();
}
