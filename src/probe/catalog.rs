//! Groups places into sites, for the recorder and for scripts.
//!
//! Adding a module only sorts and numbers its sites, because a program can have 200,000 of them and
//! a run hits a fraction. Control flow, guards and source text are looked up when a site is first
//! asked about, and so are the places themselves if all statements are traced.

use super::observer::Armed;
use super::source::Sources;
use crate::base::{LinkAddr, hex};
use crate::dwarf::{Function, Module, Place, PlaceKind, StatementSurvey};
use crate::trace::raw::SiteId;
use crate::trace::{Probe, ProbeKind, Site, SiteShape};
use rustc_hash::FxHashSet;
use std::{cell::OnceCell, ops::Range, sync::Arc};

/// The `group` of a site whose id was only reserved.
const NO_GROUP: u32 = u32::MAX;

/// The sites of one call to `Catalog::add`, in rising order of address.
struct ModuleSites<T> {
    module: Arc<Module>,
    path: Arc<str>,
    build_id: Option<Arc<str>>,
    places: Vec<(Place, T)>,
    surveyed: Option<SurveyedPlaces<T>>,
    sites: Range<usize>,
}

/// The places of a survey, which are made one function at a time.
struct SurveyedPlaces<T> {
    survey: Arc<StatementSurvey>,
    tag: T,
    by_function: Vec<OnceCell<Vec<(Place, T)>>>,
}

/// An address at which a function of a survey has places.
#[derive(Clone, Copy)]
struct SurveyedStatement {
    addr: LinkAddr,
    function: u32,
}

impl<T: Clone> SurveyedPlaces<T> {
    fn at(&self, module: &Module, statement: SurveyedStatement) -> &[(Place, T)] {
        let index = statement.function as usize;
        let places = self.by_function[index].get_or_init(|| {
            let places = module.surveyed_places(&self.survey, &self.survey.functions[index]);
            places
                .into_iter()
                .map(|place| (place, self.tag.clone()))
                .collect()
        });
        let rest = &places[places.partition_point(|(place, _)| place.addr < statement.addr)..];
        &rest[..rest.partition_point(|(place, _)| place.addr == statement.addr)]
    }

    /// Returns the statements that have their addresses to themselves, in rising order. The places
    /// of the few others are made now and put before `listed`, so that each site has one list.
    fn list_or_defer(
        &self,
        module: &Module,
        listed: &mut Vec<(Place, T)>,
    ) -> Vec<SurveyedStatement> {
        let mut all = Vec::new();
        for (function, surveyed) in (0..).zip(&self.survey.functions) {
            all.extend(
                surveyed
                    .statements
                    .iter()
                    .map(|&addr| SurveyedStatement { addr, function }),
            );
        }
        all.sort_by_key(|statement| statement.addr);
        let taken: FxHashSet<LinkAddr> = listed.iter().map(|(place, _)| place.addr).collect();
        let mut deferred = Vec::with_capacity(all.len());
        let mut made = Vec::new();
        for group in all.chunk_by(|a, b| a.addr == b.addr) {
            if group.len() == 1 && !taken.contains(&group[0].addr) {
                deferred.push(group[0]);
                continue;
            }
            for &statement in group {
                made.extend_from_slice(self.at(module, statement));
            }
        }
        listed.splice(..0, made);
        deferred
    }
}

enum SitePlaces {
    /// These of `ModuleSites::places`.
    Listed(Range<u32>),
    /// Those that the function with this index in the survey has at the address.
    Surveyed(u32),
}

struct SiteRecord {
    addr: LinkAddr,
    /// An index into `Catalog::modules`.
    group: u32,
    places: SitePlaces,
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

impl<T: Clone> Catalog<T> {
    /// Makes new sites of `places`, which keep their order within an address.
    ///
    /// It adds `internal` sites, which have no places, for guards and at the entry of the function
    /// around each place that `needs_entry`. An entry gives exact frames, and the values that the
    /// parameters had. The result also serves other processes that map the module.
    pub fn add(
        &mut self,
        module: &Arc<Module>,
        places: Vec<(Place, T)>,
        needs_entry: impl Fn(&Place, &T) -> bool,
    ) -> Vec<Armed> {
        self.add_sites(module, None, places, needs_entry)
    }

    /// The same, with all the statements of a survey before `places`. Those have the tag `tag`, and
    /// need their entries. Their places are made only when they are asked for.
    pub fn add_surveyed(
        &mut self,
        module: &Arc<Module>,
        survey: Arc<StatementSurvey>,
        tag: T,
        places: Vec<(Place, T)>,
        needs_entry: impl Fn(&Place, &T) -> bool,
    ) -> Vec<Armed> {
        let surveyed = SurveyedPlaces {
            by_function: survey.functions.iter().map(|_| OnceCell::new()).collect(),
            survey,
            tag,
        };
        self.add_sites(module, Some(surveyed), places, needs_entry)
    }

    fn add_sites(
        &mut self,
        module: &Arc<Module>,
        surveyed: Option<SurveyedPlaces<T>>,
        mut places: Vec<(Place, T)>,
        needs_entry: impl Fn(&Place, &T) -> bool,
    ) -> Vec<Armed> {
        let mut guards = Vec::new();
        let mut function_entries = Vec::new();
        for (place, tag) in &places {
            if let Some(guard) = &place.guard {
                guards.extend(&guard.quiet_after);
                guards.extend(&guard.fires_after);
            }
            if needs_entry(place, tag) {
                function_entries.push(body(module, place));
            }
        }
        let mut deferred = Vec::new();
        if let Some(surveyed) = &surveyed {
            for function in &surveyed.survey.functions {
                guards.extend(&function.guards);
                function_entries.push(function.entry);
            }
            deferred = surveyed.list_or_defer(module, &mut places);
        }
        places.sort_by_key(|(place, _)| place.addr);
        sort_distinct(&mut guards);
        sort_distinct(&mut function_entries);
        let mut addresses: Vec<LinkAddr> = places.iter().map(|(place, _)| place.addr).collect();
        addresses.extend(deferred.iter().map(|statement| statement.addr));
        addresses.extend(&guards);
        addresses.extend(&function_entries);
        sort_distinct(&mut addresses);

        let first_site = self.sites.len();
        self.sites.reserve(addresses.len());
        let mut armed = Vec::with_capacity(addresses.len());
        let mut next_place = 0;
        let mut deferred = deferred.into_iter().peekable();
        let mut guards = guards.into_iter().peekable();
        let mut function_entries = function_entries.into_iter().peekable();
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
            let statement = deferred.next_if(|statement| statement.addr == addr);
            armed.push(Armed {
                site: SiteId(self.sites.len() as u32),
                addr,
                semaphore,
                stopping: false,
                internal: first_place == next_place && statement.is_none(),
            });
            self.sites.push(SiteRecord {
                addr,
                group: self.modules.len() as u32,
                places: match statement {
                    Some(statement) => SitePlaces::Surveyed(statement.function),
                    None => SitePlaces::Listed(first_place as u32..next_place as u32),
                },
                is_guard: guards.next_if_eq(&addr).is_some(),
                starts_frame: function_entries.next_if_eq(&addr).is_some(),
                shape: None,
            });
        }
        self.modules.push(ModuleSites {
            module: module.clone(),
            path: module.path().to_string_lossy().into(),
            build_id: build_id(module).map(Arc::from),
            places,
            surveyed,
            sites: first_site..self.sites.len(),
        });
        armed
    }

    /// Takes an id for a site that is in no module, as a script's line is.
    pub fn reserve(&mut self) -> SiteId {
        self.sites.push(SiteRecord {
            addr: LinkAddr(0),
            group: NO_GROUP,
            places: SitePlaces::Listed(0..0),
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
        let (group, addr) = (self.group(site), self.addr(site));
        match (&self.sites[site.0 as usize].places, &group.surveyed) {
            (SitePlaces::Listed(range), _) => {
                &group.places[range.start as usize..range.end as usize]
            }
            (&SitePlaces::Surveyed(function), Some(surveyed)) => {
                surveyed.at(&group.module, SurveyedStatement { addr, function })
            }
            (SitePlaces::Surveyed(_), None) => unreachable!("its module has a survey"),
        }
    }

    /// The tags that its places have, without making those of a survey.
    pub fn tags(&self, site: SiteId) -> impl Iterator<Item = &T> {
        let (listed, surveyed) = match self.sites[site.0 as usize].places {
            SitePlaces::Listed(_) => (self.places(site), None),
            SitePlaces::Surveyed(_) => (&[][..], self.group(site).surveyed.as_ref()),
        };
        listed
            .iter()
            .map(|(_, tag)| tag)
            .chain(surveyed.map(|it| &it.tag))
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
    function
        .map(|function| function.outermost().entry)
        .or_else(|| Some(module.body_at(addr)?.entry))
        .unwrap_or(addr)
}

fn sort_distinct(addresses: &mut Vec<LinkAddr>) {
    // The stable sort merges runs, and these come as a few long ones.
    addresses.sort();
    addresses.dedup();
}
