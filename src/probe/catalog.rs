//! Groups places into sites, for the recorder and for scripts.
//!
//! Adding a module sorts and numbers, and no more: a program can have 200,000 sites, of which a run hits a fraction.
//! Control flow, guards and source text are looked up when a site is first asked about.

use super::observer::Armed;
use super::source::Sources;
use crate::base::LinkAddr;
use crate::dwarf::{Function, Module, Place, PlaceKind};
use crate::trace::raw::SiteId;
use crate::trace::{Probe, ProbeKind, Shape, Site};
use std::{fmt::Write, ops::Range, sync::Arc};

/// The sites of one call to `Catalog::add`, in rising order of address.
struct Shelf<T> {
    module: Arc<Module>,
    path: Arc<str>,
    build_id: Option<Arc<str>>,
    places: Vec<(Place, T)>,
    sites: Range<usize>,
}

struct Entry {
    addr: LinkAddr,
    shelf: u32,
    places: Range<u32>,
    /// A guard names it.
    guarding: bool,
    /// It is an entry that some place needs.
    framing: bool,
    shape: Option<Shape>,
}

/// `T` is the client's tag on a place: which handler it runs, say.
pub struct Catalog<T> {
    shelves: Vec<Shelf<T>>,
    entries: Vec<Entry>,
    sources: Sources,
}

impl<T> Default for Catalog<T> {
    fn default() -> Catalog<T> {
        Catalog {
            shelves: Vec::new(),
            entries: Vec::new(),
            sources: Sources::default(),
        }
    }
}

impl<T> Catalog<T> {
    /// Makes new sites of `places`, which keep their order within an address. Sites without places are added for
    /// guards, and at the entry of the function around each place that `needs_entry`: for exact frames, or for entry
    /// values. Those are `internal`; none is `stopping`. Keep the list for other processes that map the module.
    pub fn add(
        &mut self,
        module: &Arc<Module>,
        mut places: Vec<(Place, T)>,
        needs_entry: impl Fn(&Place, &T) -> bool,
    ) -> Vec<Armed> {
        places.sort_by_key(|(place, _)| place.addr);
        let guards = places
            .iter()
            .filter_map(|(place, _)| place.guard.as_deref());
        let guarding = sorted(
            guards
                .flat_map(|guard| guard.quiet_after.iter().chain(&guard.fires_after))
                .copied(),
        );
        let entries = places.iter().filter(|(place, tag)| needs_entry(place, tag));
        let entries = sorted(entries.map(|(place, _)| body(module, place)));
        let addresses = places
            .iter()
            .map(|(place, _)| place.addr)
            .chain(guarding.iter().chain(&entries).copied());

        let (first, shelf) = (self.entries.len(), self.shelves.len() as u32);
        let (mut guarding, mut entries) = (guarding.iter().peekable(), entries.iter().peekable());
        let mut next_place = 0;
        let mut armed = Vec::new();
        for addr in sorted(addresses) {
            let start = next_place;
            next_place += places[start..]
                .iter()
                .take_while(|(place, _)| place.addr == addr)
                .count();
            let semaphore =
                places[start..next_place]
                    .iter()
                    .find_map(|(place, _)| match &place.kind {
                        PlaceKind::Mark(mark) => mark.semaphore,
                        _ => None,
                    });
            let site = SiteId(self.entries.len() as u32);
            armed.push(Armed {
                site,
                addr,
                semaphore,
                stopping: false,
                internal: start == next_place,
            });
            let (guarding, framing) = (
                guarding.next_if_eq(&&addr).is_some(),
                entries.next_if_eq(&&addr).is_some(),
            );
            self.entries.push(Entry {
                addr,
                shelf,
                places: start as u32..next_place as u32,
                guarding,
                framing,
                shape: None,
            });
        }
        let (path, build_id) = (
            module.path().to_string_lossy().into(),
            build_id(module).map(Arc::from),
        );
        self.shelves.push(Shelf {
            module: module.clone(),
            path,
            build_id,
            places,
            sites: first..self.entries.len(),
        });
        armed
    }

    /// The other methods take only such sites.
    #[inline]
    pub fn contains(&self, site: SiteId) -> bool {
        (site.0 as usize) < self.entries.len()
    }

    pub fn module(&self, site: SiteId) -> &Arc<Module> {
        &self.shelf(site).module
    }

    pub fn addr(&self, site: SiteId) -> LinkAddr {
        self.entries[site.0 as usize].addr
    }

    /// In firing order.
    pub fn places(&self, site: SiteId) -> &[(Place, T)] {
        let Range { start, end } = self.entries[site.0 as usize].places;
        &self.shelf(site).places[start as usize..end as usize]
    }

    /// Whether it would be a site even without places of its own.
    pub fn serves_others(&self, site: SiteId) -> bool {
        let entry = &self.entries[site.0 as usize];
        entry.guarding || entry.framing
    }

    /// For `Frames::step`. Where it has `entry`, the plan wants `Planner::entry_slot`.
    #[inline]
    pub fn shape(&mut self, site: SiteId) -> Shape {
        self.entries[site.0 as usize]
            .shape
            .unwrap_or_else(|| self.find_shape(site))
    }

    /// A place of `site` stays quiet if `Step::previous` is one of these.
    pub fn quiet_after(&self, site: SiteId, place: &Place) -> Vec<SiteId> {
        let sites = self.shelf(site).sites.clone();
        let find = |addr| {
            self.entries[sites.clone()]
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
        let Shape {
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
        let (shelf, addr) = (self.shelf(site), self.addr(site));
        let flow = shelf.module.flow_at(addr);
        Site {
            module: shelf.path.clone(),
            build_id: shelf.build_id.clone(),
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

    fn shelf(&self, site: SiteId) -> &Shelf<T> {
        &self.shelves[self.entries[site.0 as usize].shelf as usize]
    }

    #[cold]
    fn find_shape(&mut self, site: SiteId) -> Shape {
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
        let watched = entry || is_row || self.entries[site.0 as usize].guarding;
        let returns = places().any(|place| match place.kind {
            PlaceKind::Return { tail_call } => tail_call || !is_after_stub(place),
            _ => false,
        });
        *self.entries[site.0 as usize].shape.insert(Shape {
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
            text: place
                .file
                .as_ref()
                .and_then(|file| sources.line(module, file, place.line)),
            quiet_after: self.quiet_after(site, place),
            variables: Vec::new(),
        }
    }
}

/// A module's build id in hex, as traces have it.
pub fn build_id(module: &Module) -> Option<String> {
    let digits = |mut text: String, byte| {
        let _ = write!(text, "{byte:02x}");
        text
    };
    module
        .build_id()
        .map(|id| id.iter().fold(String::new(), digits))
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

fn sorted(addresses: impl Iterator<Item = LinkAddr>) -> Vec<LinkAddr> {
    let mut addresses: Vec<LinkAddr> = addresses.collect();
    // The stable sort merges runs, and these come as a few long ones.
    addresses.sort();
    addresses.dedup();
    addresses
}
