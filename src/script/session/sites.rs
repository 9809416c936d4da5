//! The script's sites: which to arm in a module, and what to capture and run at each.
//!
//! The work is done in two steps. When a module is mapped, the places of all handlers that cover it
//! are joined into sites. A site's plan is worked out only when the engine first asks for it, since
//! most sites of a wide pattern are never hit.

use super::coverage::ProbeCoverage;
use super::returns::ReturnKey;
use crate::arch::{self, Reg};
use crate::base::LinkAddr;
use crate::dwarf::{CfaRule, Detail, Module, Place, PlaceKind};
use crate::probe::{Armed, Catalog, GoroutineHit};
use crate::script::bind::{Binder, PlaceInModule};
use crate::script::bound::BoundRead;
use crate::script::diagnostic::{Diagnostic, Result};
use crate::script::event::BoundProbe;
use crate::script::process::ProcessIdentity;
use crate::script::program::{HandlerRoutine, ProbeHandler, RoutineKind};
use crate::trace::{SiteShape, raw::SiteId};
use crate::vars::plan::{Address, Op, Operand, Plan, Slot, Temp};
use rustc_hash::FxHashMap;
use std::{rc::Rc, sync::Arc};

const ADDRESS_BYTES: u8 = size_of::<u64>() as u8;

/// Stands in where a function has no unwind table: the return address is on top of the stack.
const CFA_AT_ENTRY: CfaRule =
    CfaRule::direct(Reg::STACK_POINTER, -(arch::RETURN_ADDRESS_OFFSET as i64));

/// What happens at a place, and for which handler.
#[derive(Clone)]
pub struct HandlerTag {
    pub handler: usize,
    pub role: PlaceRole,
}

#[derive(Clone)]
pub enum PlaceRole {
    /// The handler runs.
    Body,
    /// The entry routine of a `.return` handler runs.
    Entry,
    /// The function leaves by a tail call, and its `.return` handler waits for the result.
    TailCall,
    /// A call that has left by a tail call arrives in another function, or jumps on from there.
    TailCallRoute,
    /// The function that was jumped to returns, and so does the one that left at this other place.
    TailCallReturn(Rc<Place>),
}

impl HandlerTag {
    /// Which of the handler's routines runs at the place, if any.
    fn routine_kind(&self) -> Option<RoutineKind> {
        match self.role {
            PlaceRole::Body | PlaceRole::TailCallReturn(_) => Some(RoutineKind::Body),
            PlaceRole::Entry => Some(RoutineKind::Entry),
            PlaceRole::TailCall | PlaceRole::TailCallRoute => None,
        }
    }

    fn routine<'h>(&self, handlers: &'h [ProbeHandler]) -> Option<&'h HandlerRoutine> {
        Some(handlers[self.handler].routine(self.routine_kind()?))
    }
}

/// A site with its plan, and with the reads of each handler bound to that plan's slots.
pub struct BoundSite {
    pub module: Arc<Module>,
    pub addr: LinkAddr,
    pub shape: SiteShape,
    pub plan: Arc<Plan>,
    /// At a function's entry: the slot that holds the registers of the call.
    pub entry_slot: Option<usize>,
    /// In Go code: the slot that tells the goroutine.
    pub goroutine_slot: Option<usize>,
    /// After a call through the PLT: the slot that holds the stack pointer, which tells the call.
    pub stack_pointer_slot: Option<usize>,
    /// It is a tail call whose target has a site too.
    pub is_tail_call: bool,
    /// In firing order.
    pub firings: Vec<Firing>,
}

impl BoundSite {
    /// The firing that ends a function which made a tail call to the one that returns here.
    pub fn tail_call_return(&self, key: ReturnKey) -> Option<&Firing> {
        self.firings.iter().find(|firing| {
            matches!(firing.tag.role, PlaceRole::TailCallReturn(_)) && firing.return_key() == key
        })
    }
}

/// One handler at one place of a site.
pub struct Firing {
    pub tag: HandlerTag,
    pub probe: BoundProbe,
    /// The entry of the function that the probe is about.
    function: LinkAddr,
    /// It does not fire if the frame's last watched site was one of these.
    pub quiet_after: Vec<SiteId>,
    pub caller: Option<CallerTest>,
}

impl Firing {
    #[inline]
    pub fn return_key(&self) -> ReturnKey {
        ReturnKey {
            handler: self.tag.handler,
            function: self.function,
        }
    }
}

/// A `.callee` probe fires only for the calls that one function makes.
pub struct CallerTest {
    /// The slot that holds the return address.
    pub slot: usize,
    /// It lists the return addresses of those calls.
    pub detail: Arc<Detail>,
}

/// Processes that have the same module under the same handlers share their sites.
#[derive(PartialEq, Eq, Hash)]
struct CoveredModule {
    /// Its address identifies it, since the loader keeps every module alive.
    module: *const Module,
    handlers: Vec<usize>,
}

pub struct SiteTable<'p> {
    handlers: &'p [ProbeHandler],
    pub binder: Binder,
    catalog: Catalog<HandlerTag>,
    armed: FxHashMap<CoveredModule, Arc<[Armed]>>,
    /// By site id. An entry is `None` until its site is first needed.
    bound: Vec<Option<Rc<BoundSite>>>,
}

impl<'p> SiteTable<'p> {
    pub fn new(handlers: &'p [ProbeHandler], binder: Binder) -> SiteTable<'p> {
        SiteTable {
            handlers,
            binder,
            catalog: Catalog::default(),
            armed: FxHashMap::default(),
            bound: Vec::new(),
        }
    }

    /// The sites of a module that this process has mapped. A handler that should have places there,
    /// and has none, adds a warning.
    pub fn sites_to_arm(
        &mut self,
        process: &ProcessIdentity,
        module: &Arc<Module>,
        coverage: &mut ProbeCoverage,
        warnings: &mut Vec<Diagnostic>,
    ) -> Arc<[Armed]> {
        let mut covered = CoveredModule {
            module: Arc::as_ptr(module),
            handlers: Vec::new(),
        };
        for (index, handler) in self.handlers.iter().enumerate() {
            if let Some(matched) = handler.matched_point()
                && matched.code().is_some()
                && matched.covers_module(process, module)
            {
                covered.handlers.push(index);
            }
        }
        if let Some(armed) = self.armed.get(&covered) {
            return armed.clone();
        }
        let mut places = Vec::new();
        for &index in &covered.handlers {
            match self.tagged_places(index, module) {
                Ok(found) => places.extend(found),
                Err(error) => {
                    coverage.first_failure.get_or_insert(error.message().into());
                    warnings.push(error.into_warning());
                }
            }
        }
        for text in module.take_warnings() {
            warnings.push(Diagnostic::warning(None, text));
        }
        let armed: Arc<[Armed]> = self.add_sites(module, places).into();
        coverage.sites += armed.iter().filter(|site| !site.internal).count() as u64;
        tracing::debug!(
            module = %module.path().display(),
            handlers = covered.handlers.len(),
            sites = armed.len(),
            "chose the script's sites"
        );
        self.armed.insert(covered, armed.clone());
        armed
    }

    fn add_sites(
        &mut self,
        module: &Arc<Module>,
        mut places: Vec<(Place, HandlerTag)>,
    ) -> Vec<Armed> {
        // What a `.return` handler saves is the last thing to happen at the call.
        places.sort_by_key(|(place, tag)| {
            (place.firing_order(), matches!(tag.role, PlaceRole::Entry))
        });
        let handlers = self.handlers;
        // Values that survive only in the registers of the call need a site at the function's
        // entry.
        let needs_entry = |place: &Place, tag: &HandlerTag| {
            let reads_target = tag
                .routine(handlers)
                .is_some_and(|routine| !routine.reads.is_empty());
            reads_target && matches!(place.kind, PlaceKind::Statement | PlaceKind::Inline)
        };
        let mut sites = self.catalog.add(module, places, needs_entry);
        for armed in &mut sites {
            let tags = self.catalog.places(armed.site).iter().map(|(_, tag)| tag);
            let mut routines = tags.filter_map(|tag| tag.routine(handlers));
            armed.stopping = routines.any(|routine| routine.stops.is_some());
        }
        self.bound.resize(self.bound.len() + sites.len(), None);
        sites
    }

    /// Every place in the module at which something must happen for one handler.
    fn tagged_places(
        &self,
        index: usize,
        module: &Arc<Module>,
    ) -> Result<Vec<(Place, HandlerTag)>> {
        let handler = &self.handlers[index];
        let Some(matched) = handler.matched_point() else {
            return Ok(Vec::new());
        };
        let tag = |role| HandlerTag {
            handler: index,
            role,
        };
        let mut tagged = Vec::new();
        for place in matched.places_in(module, handler.span)? {
            let route = match place.kind {
                PlaceKind::Return { tail_call: true } => module.tail_call_route(&place),
                _ => None,
            };
            let Some(route) = route else {
                tagged.push((place, tag(PlaceRole::Body)));
                continue;
            };
            for waypoint in route.waypoints {
                tagged.push((waypoint, tag(PlaceRole::TailCallRoute)));
            }
            for callee_return in route.ends {
                let origin = Place {
                    kind: callee_return.kind.clone(),
                    ..place.clone()
                };
                tagged.push((
                    callee_return,
                    tag(PlaceRole::TailCallReturn(Rc::new(origin))),
                ));
            }
            tagged.push((place, tag(PlaceRole::TailCall)));
        }
        for place in handler.entry_places(module)? {
            tagged.push((place, tag(PlaceRole::Entry)));
        }
        Ok(tagged)
    }

    /// `None` for an id that was never given out.
    #[inline]
    pub fn get(&mut self, id: SiteId) -> Option<Rc<BoundSite>> {
        match self.bound.get(id.0 as usize)? {
            Some(site) => Some(site.clone()),
            None => Some(self.bind(id)),
        }
    }

    #[cold]
    fn bind(&mut self, id: SiteId) -> Rc<BoundSite> {
        let shape = self.catalog.shape(id);
        let module = self.catalog.module(id).clone();
        let addr = self.catalog.addr(id);
        let mut plan = Plan::default();
        let mut firings = Vec::new();
        let mut stack_pointer_slot = None;
        let mut is_tail_call = false;
        for (here, tag) in self.catalog.places(id) {
            let handler = &self.handlers[tag.handler];
            let is_return = matches!(here.kind, PlaceKind::Return { .. });
            if is_return && matches!(tag.role, PlaceRole::TailCall | PlaceRole::TailCallRoute) {
                is_tail_call = true;
            }
            if is_return && handler.probes_plt() && !handler.entry.roots.is_empty() {
                let ops = vec![Op::EmitValue(Operand::Reg(Reg::STACK_POINTER))];
                stack_pointer_slot = Some(plan.add(Slot { key: 0, ops }));
            }
            // The handler of a function that left by a tail call sees that function.
            let place = match &tag.role {
                PlaceRole::TailCallReturn(origin) => origin,
                _ => here,
            };
            let at = PlaceInModule {
                module: &module,
                place,
            };
            let reads = match tag.routine_kind() {
                Some(kind) => self.binder.bind(handler, kind, Some(at), &mut plan),
                None => Vec::new(),
            };
            let caller = match &here.detail {
                Some(detail) if depends_on_caller(detail) => Some(CallerTest {
                    slot: capture_return_address(&module, addr, &mut plan),
                    detail: detail.clone(),
                }),
                _ => None,
            };
            firings.push(Firing {
                tag: tag.clone(),
                probe: probe_at(handler, &module, place, reads),
                function: place
                    .function
                    .as_ref()
                    .map_or(place.addr, |function| function.entry),
                quiet_after: self.catalog.quiet_after(id, here),
                caller,
            });
        }
        let reads_target = self
            .handlers
            .iter()
            .any(|handler| !handler.body.reads.is_empty());
        let mut entry_slot = None;
        if shape.entry && reads_target {
            entry_slot = self.binder.planner.entry_slot(&module, addr, &mut plan);
        }
        let mut goroutine_slot = None;
        if module.is_go() {
            goroutine_slot = Some(plan.add(GoroutineHit::slot()));
        }
        let site = Rc::new(BoundSite {
            module,
            addr,
            shape,
            plan: Arc::new(plan),
            entry_slot,
            goroutine_slot,
            stack_pointer_slot,
            is_tail_call,
            firings,
        });
        self.bound[id.0 as usize] = Some(site.clone());
        site
    }
}

/// What `pp()`, `pn()` and `ppfunc()` give for a handler at a place.
fn probe_at(
    handler: &ProbeHandler,
    module: &Module,
    place: &Place,
    reads: Vec<BoundRead>,
) -> BoundProbe {
    let matched = handler
        .matched_point()
        .expect("only a process probe has places");
    let program: &Module = match matched.programs.first() {
        Some(program) if matched.point.library.is_some() => program,
        _ => module,
    };
    let pn = match &handler.alias {
        Some(alias) => alias.clone(),
        None => place.pn(program, module, &matched.point),
    };
    let names_function = matched.code().is_some_and(|code| code.spec().is_some());
    let function: &str = match &place.function {
        Some(function) if names_function => &function.name,
        _ => "",
    };
    BoundProbe {
        pp: place.pp(module, &matched.point).as_bytes().into(),
        pn: pn.as_bytes().into(),
        function: function.as_bytes().into(),
        is_return: matched.entry_point().is_some(),
        mark: match &place.kind {
            PlaceKind::Mark(mark) => Some(mark.clone()),
            _ => None,
        },
        reads,
    }
}

fn depends_on_caller(detail: &Detail) -> bool {
    matches!(detail, Detail::Callee { return_addresses, .. } if !return_addresses.is_empty())
}

/// Adds a slot for the return address of the function at `addr`, and gives its index.
fn capture_return_address(module: &Module, addr: LinkAddr, plan: &mut Plan) -> usize {
    let rule = module.cfa_rule(addr).unwrap_or(CFA_AT_ENTRY);
    let mut ops = Vec::new();
    let mut cfa = Address {
        base: Operand::Reg(rule.reg),
        offset: rule.offset as i32,
    };
    if let Some(addend) = rule.after_load {
        let loaded = Temp(0);
        ops.push(Op::Load {
            to: loaded,
            from: cfa,
            size: ADDRESS_BYTES,
        });
        cfa = Address {
            base: Operand::Temp(loaded),
            offset: addend as i32,
        };
    }
    ops.push(Op::EmitBytes {
        from: Address {
            offset: cfa.offset.wrapping_add(arch::RETURN_ADDRESS_OFFSET),
            ..cfa
        },
        len: Operand::Const(ADDRESS_BYTES.into()),
        max: ADDRESS_BYTES.into(),
    });
    plan.add(Slot { key: 0, ops })
}
