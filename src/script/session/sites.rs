//! The script's sites: which to arm in a module, and what to capture and run at each.

use crate::base::LinkAddr;
use crate::dwarf::{Detail, Module, Place, PlaceKind};
use crate::probe::{Armed, Catalog};
use crate::script::bind::{Binder, Bound};
use crate::script::diagnostic::Diagnostic;
use crate::script::event::Probe;
use crate::script::find::{Found, Identity};
use crate::script::program::{Handler, Routine};
use crate::trace::{Shape, raw::SiteId};
use crate::vars::plan::{Address, Op, Operand, Plan, Slot};
use rustc_hash::FxHashMap;
use std::{rc::Rc, sync::Arc};

/// What happens at a place, and for which handler.
#[derive(Clone)]
pub struct Tag {
    pub handler: usize,
    pub role: Role,
}

#[derive(Clone)]
pub enum Role {
    Body,
    /// The entry routine of a `.return` handler runs.
    Entry,
    /// The function leaves by a tail call, and its handler waits for the result.
    Defer,
    /// The function that was jumped to returns, and so does the one that left at this place.
    Resume(Rc<Place>),
}

impl Tag {
    fn routine<'h>(&self, handlers: &'h [Handler]) -> Option<&'h Routine> {
        match self.role {
            Role::Body | Role::Resume(_) => Some(&handlers[self.handler].body),
            Role::Entry => Some(&handlers[self.handler].entry),
            Role::Defer => None,
        }
    }
}

pub struct Site {
    pub module: Arc<Module>,
    pub addr: LinkAddr,
    pub shape: Shape,
    pub plan: Arc<Plan>,
    pub entry_slot: Option<usize>,
    /// In firing order.
    pub firings: Vec<Firing>,
}

pub struct Firing {
    pub tag: Tag,
    pub probe: Probe,
    /// The entry of the function that it speaks of.
    pub function: LinkAddr,
    pub quiet_after: Vec<SiteId>,
    /// For `.callee`: the slot with the return address, and the place's `Detail` with those that count.
    pub caller: Option<(usize, Arc<Detail>)>,
}

pub struct Sites<'p> {
    handlers: &'p [Handler],
    pub binder: Binder,
    catalog: Catalog<Tag>,
    /// By the module's address, which the loader keeps alive, and the handlers that cover it.
    armed: FxHashMap<(*const Module, Vec<usize>), Arc<[Armed]>>,
    /// Worked out on first use, since most sites of a wide pattern are never hit.
    bound: Vec<Option<Rc<Site>>>,
}

impl<'p> Sites<'p> {
    pub fn new(handlers: &'p [Handler], binder: Binder) -> Sites<'p> {
        Sites {
            handlers,
            binder,
            catalog: Catalog::default(),
            armed: FxHashMap::default(),
            bound: Vec::new(),
        }
    }

    pub fn arm(
        &mut self,
        process: &Identity,
        module: &Arc<Module>,
        warnings: &mut Vec<Diagnostic>,
    ) -> Arc<[Armed]> {
        let covers = |found: &Found| found.code().is_some() && found.covers_module(process, module);
        let covering = (0..self.handlers.len())
            .filter(|&index| self.handlers[index].found().is_some_and(covers));
        let key = (Arc::as_ptr(module), covering.collect::<Vec<_>>());
        if let Some(armed) = self.armed.get(&key) {
            return armed.clone();
        }
        let mut places = Vec::new();
        for &index in &key.1 {
            match self.places(index, module) {
                Ok(found) => places.extend(found),
                Err(error) => warnings.push(error.into_warning()),
            }
        }
        warnings.extend(
            module
                .take_warnings()
                .into_iter()
                .map(|text| Diagnostic::warning(None, text)),
        );
        // What a `.return` handler saves is the last thing to happen at the call.
        places.sort_by_key(|(place, tag)| (place.firing_order(), matches!(tag.role, Role::Entry)));
        let handlers = self.handlers;
        let needs_entry = |place: &Place, tag: &Tag| {
            // Values that survive only in the registers of the call are joined from there.
            matches!(place.kind, PlaceKind::Statement | PlaceKind::Inline)
                && tag.routine(handlers).is_some_and(|it| !it.reads.is_empty())
        };
        let mut armed = self.catalog.add(module, places, needs_entry);
        for armed in &mut armed {
            armed.stopping = self
                .catalog
                .places(armed.site)
                .iter()
                .any(|(_, tag)| tag.routine(handlers).is_some_and(|it| it.stops.is_some()));
        }
        self.bound.resize(self.bound.len() + armed.len(), None);
        self.armed.entry(key).or_insert(armed.into()).clone()
    }

    fn places(&self, index: usize, module: &Arc<Module>) -> Result<Vec<(Place, Tag)>, Diagnostic> {
        let handler = &self.handlers[index];
        let Some((found, code)) = handler
            .found()
            .and_then(|found| Some((found, found.code()?)))
        else {
            return Ok(Vec::new());
        };
        let complain =
            |error: crate::dwarf::Error| Diagnostic::semantic(handler.span, error.to_string());
        let places = match found
            .matches
            .iter()
            .find(|(known, _)| Arc::ptr_eq(known, module))
        {
            Some((_, places)) => places.clone(),
            None => match module.places(code).map_err(complain)? {
                none if none.is_empty() && found.point.library.is_none() => {
                    Err(complain(module.explain_no_match(code)))?
                }
                places => places,
            },
        };
        let mut tagged = Vec::new();
        let mut add = |place, role| {
            tagged.push((
                place,
                Tag {
                    handler: index,
                    role,
                },
            ))
        };
        for place in places {
            let is_tail_call = matches!(place.kind, PlaceKind::Return { tail_call: true });
            let ends = if is_tail_call {
                module.tail_callee_returns(&place)
            } else {
                Vec::new()
            };
            let role = if ends.is_empty() {
                Role::Body
            } else {
                Role::Defer
            };
            for end in ends {
                let origin = Rc::new(Place {
                    kind: end.kind.clone(),
                    ..place.clone()
                });
                add(end, Role::Resume(origin));
            }
            add(place, role);
        }
        crate::script::entry_places(handler, found, module)?
            .into_iter()
            .for_each(|place| add(place, Role::Entry));
        Ok(tagged)
    }

    /// `None` for an id that was never given out.
    #[inline]
    pub fn get(&mut self, id: SiteId) -> Option<Rc<Site>> {
        self.bound
            .get(id.0 as usize)?
            .clone()
            .or_else(|| Some(self.bind(id)))
    }

    #[cold]
    fn bind(&mut self, id: SiteId) -> Rc<Site> {
        let (shape, module, addr) = (
            self.catalog.shape(id),
            self.catalog.module(id).clone(),
            self.catalog.addr(id),
        );
        let mut plan = Plan::default();
        let mut firings = Vec::new();
        for (here, tag) in self.catalog.places(id) {
            let place = if let Role::Resume(origin) = &tag.role {
                origin
            } else {
                here
            };
            let (at, at_entry) = (Some((&module, place)), matches!(tag.role, Role::Entry));
            let reads = tag
                .routine(self.handlers)
                .map(|routine| self.binder.bind(routine, at_entry, at, &mut plan));
            let caller = here
                .detail
                .clone()
                .filter(|detail| depends_on_caller(detail));
            firings.push(Firing {
                tag: tag.clone(),
                probe: describe(
                    &self.handlers[tag.handler],
                    &module,
                    place,
                    reads.unwrap_or_default(),
                ),
                function: place
                    .function
                    .as_ref()
                    .map_or(place.addr, |function| function.entry),
                quiet_after: self.catalog.quiet_after(id, here),
                caller: caller.map(|detail| (return_address(&module, addr, &mut plan), detail)),
            });
        }
        let reads_anything = self
            .handlers
            .iter()
            .any(|handler| !handler.body.reads.is_empty());
        let entry_slot = (shape.entry && reads_anything)
            .then(|| self.binder.planner.entry_slot(&module, addr, &mut plan))
            .flatten();
        let site = Rc::new(Site {
            module,
            addr,
            shape,
            plan: Arc::new(plan),
            entry_slot,
            firings,
        });
        self.bound[id.0 as usize].insert(site).clone()
    }
}

fn describe(handler: &Handler, module: &Module, place: &Place, reads: Vec<Bound>) -> Probe {
    let found = handler.found().expect("only a process probe has places");
    let program = found
        .programs
        .first()
        .filter(|_| found.point.library.is_some())
        .map_or(module, |program| program);
    let pn = handler
        .alias
        .clone()
        .unwrap_or_else(|| place.pn(program, module, &found.point));
    let is_function = found.code().is_some_and(|code| code.spec().is_some());
    Probe {
        pp: place.pp(module, &found.point).as_bytes().into(),
        pn: pn.as_bytes().into(),
        function: place
            .function
            .as_ref()
            .filter(|_| is_function)
            .map_or("", |function| &function.name)
            .as_bytes()
            .into(),
        is_return: found.entry_point().is_some(),
        reads,
    }
}

fn depends_on_caller(detail: &Detail) -> bool {
    matches!(detail, Detail::Callee { return_addresses, .. } if !return_addresses.is_empty())
}

/// Adds a slot for the word under the frame's address.
fn return_address(module: &Module, addr: LinkAddr, plan: &mut Plan) -> usize {
    let (reg, offset) = module
        .cfa_rule(addr)
        .map_or((crate::arch::Reg::RSP, 0), |rule| {
            (rule.reg, rule.offset as i32 - 8)
        });
    let from = Address {
        base: Operand::Reg(reg),
        offset,
    };
    plan.add(Slot {
        key: 0,
        ops: vec![Op::EmitBytes {
            from,
            len: Operand::Const(8),
            max: 8,
        }],
    })
}
