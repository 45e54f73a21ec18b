//! Choosing among several dedicated backends, in a time that doesn't grow with their number.
//!
//! A request is offered to a few of the members that are still warming up, and then to a few warm
//! ones. The first offer goes round the members, which splits scarce traffic evenly. The next go to
//! the member that last took such an offer, so that one with a large cap gets what small ones leave.

use std::{
    collections::BTreeMap,
    iter::successors,
    sync::{
        Arc,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use super::{
    context::Membership,
    destination::{Destination, Gate},
    hook::{Backend, MemberName},
    model::{Plan, StableHash},
    state::Offer,
    ticket::Ticket,
};
use crate::{
    InvalidSetting,
    error::require,
    keyed::{KeySettings, KeyTable, Keyed},
    sync::Mutex,
};

/// A request is offered to this many warming members at most, and to as many warm ones.
const MAX_OFFERS: usize = 3;

/// With this many points each on the ring, members' parts of the users differ by about a tenth.
const POINTS_PER_MEMBER: usize = 128;

const MAX_NAME_BYTES: usize = 256;

pub(super) struct Pool {
    members: Mutex<Members>,
    /// Raised when a member comes, goes, or changes between warm and warming.
    version: Arc<AtomicU64>,
    /// A member may be warm for one key and not for another. With no keys, there is one entry.
    rotations: KeyTable<Rotation>,
}

struct Members {
    by_name: BTreeMap<MemberName, Entry>,
    /// A consistent hash, if users are sticky: each belongs to the member at the next point.
    ring: Option<BTreeMap<StableHash, Arc<Destination>>>,
}

struct Entry {
    destination: Arc<Destination>,
    has_own_plan: bool,
}

/// The members, as they were at one version of the pool.
#[derive(Default)]
struct Lineup {
    version: Option<u64>,
    warming: Vec<Arc<Destination>>,
    warm: Vec<Arc<Destination>>,
}

/// Whose turn it is, for one key.
#[derive(Default)]
struct Rotation {
    key: Box<str>,
    lineup: Mutex<Arc<Lineup>>,
    next_warming: AtomicUsize,
    next_warm: AtomicUsize,
    hungry: AtomicUsize,
}

impl Keyed for Rotation {
    fn key(&self) -> &[u8] {
        self.key.as_bytes()
    }

    fn may_evict(self: &Arc<Self>) -> bool {
        true
    }
}

impl Pool {
    pub(super) fn new(keys: KeySettings, is_sticky: bool) -> Self {
        let members = Members { by_name: BTreeMap::new(), ring: is_sticky.then(BTreeMap::new) };
        Self {
            members: Mutex::new(members),
            version: Arc::default(),
            rotations: KeyTable::new(keys),
        }
    }

    /// Adds a member with the settings of `root`, and with its plan unless it has its own.
    pub(super) fn add(
        &self,
        root: &Destination,
        name: &str,
        plan: Option<Plan>,
        overall: Option<Arc<Plan>>,
    ) -> Result<(MemberName, Arc<Destination>), InvalidSetting> {
        let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len());
        let length = format_args!("a name of {} bytes", name.len());
        require(is_valid, "member", length, format_args!("one of 1 to {MAX_NAME_BYTES}"))?;
        plan.iter().try_for_each(Plan::validate)?;
        let members = &mut *self.members.lock();
        let is_new = !members.by_name.contains_key(name);
        require(is_new, "member", name, "a name that is not in the pool yet")?;
        let keys = &mut *root.keys.lock();
        require(!keys.shut_down, "member", name, "added before the layer is shut down")?;

        let (name, has_own_plan) = (MemberName::new(name), plan.is_some());
        let plan = plan.map_or_else(|| keys.plan.clone(), Arc::new);
        let membership = Membership { name: name.clone(), pool_version: self.version.clone() };
        let context = root.context.for_member(membership);
        let destination = Destination::new(context, plan, overall, keys.settings, keys.rng.fork());
        if let Some(ring) = &mut members.ring {
            ring.extend(points(&name).map(|point| (point, destination.clone())));
        }
        members
            .by_name
            .insert(name.clone(), Entry { destination: destination.clone(), has_own_plan });
        self.version.fetch_add(1, SeqCst);
        Ok((name, destination))
    }

    pub(super) fn remove(&self, name: &str) -> Option<Arc<Destination>> {
        let members = &mut *self.members.lock();
        let entry = members.by_name.remove(name)?;
        if let Some(ring) = &mut members.ring {
            points(name).for_each(|point| drop(ring.remove(&point)));
        }
        self.version.fetch_add(1, SeqCst);
        Some(entry.destination)
    }

    pub(super) fn get(&self, name: &str) -> Option<Arc<Destination>> {
        Some(self.members.lock().by_name.get(name)?.destination.clone())
    }

    pub(super) fn names(&self) -> Vec<MemberName> {
        self.members.lock().by_name.keys().cloned().collect()
    }

    pub(super) fn members(&self) -> Vec<Arc<Destination>> {
        self.members.lock().by_name.values().map(|entry| entry.destination.clone()).collect()
    }

    /// The members that were added with no plan of their own.
    pub(super) fn on_default_plan(&self) -> Vec<Arc<Destination>> {
        let members = self.members.lock();
        let entries = members.by_name.values().filter(|entry| !entry.has_own_plan);
        entries.map(|entry| entry.destination.clone()).collect()
    }

    /// Finds the member that takes a request. If none does, it may get a ticket for shared.
    pub(super) fn offer(
        &self,
        gate: Gate,
        key: Option<&str>,
        user: Option<StableHash>,
        offer: Offer,
        elapsed: Duration,
        is_ready: &mut impl FnMut(&Destination) -> bool,
    ) -> Option<Ticket> {
        let rotation = self.rotation(key.unwrap_or_default(), elapsed)?;
        let lineup = self.lineup(&rotation, key);
        let Lineup { warming, warm, .. } = &*lineup;
        let home = user.and_then(|user| self.home_of(user));
        let first = match &home {
            Some(home) => Some((home, warming.len() + warm.len())),
            None => nth(warming, rotation.next_warming.fetch_add(1, Relaxed))
                .map(|it| (it, warming.len())),
        };
        if gate != Gate::Open {
            first.filter(|_| gate == Gate::Paused).inspect(|(member, _)| member.hold(key, elapsed));
            return None;
        }

        let mut baseline: Option<Ticket> = None;
        let mut try_member = |member: &Destination, weight: usize| {
            member.start();
            let offer = Offer { weight: weight as f64, ..offer };
            let ticket = member.offer(key, offer, elapsed, is_ready)?;
            if ticket.backend() == Backend::Dedicated {
                baseline.take().map(Ticket::refund);
                return Some(ticket);
            }
            match baseline {
                None => baseline = Some(ticket),
                Some(_) => ticket.refund(),
            }
            None
        };
        let is_first = |member| first.is_some_and(|(first, _)| Arc::ptr_eq(first, member));
        let warming_member =
            first.and_then(|(member, weight)| try_member(member, weight)).or_else(|| {
                // A share is met by first offers alone, so these have no weight.
                let offers = if home.is_some() {
                    0
                } else {
                    warming.len().min(MAX_OFFERS) - usize::from(first.is_some())
                };
                (0..offers).find_map(|_| {
                    let mut turn = rotation.hungry.load(Relaxed);
                    turn = turn.wrapping_add(usize::from(is_first(nth(warming, turn)?)));
                    let ticket = try_member(nth(warming, turn)?, 0);
                    rotation
                        .hungry
                        .store(turn.wrapping_add(usize::from(ticket.is_none())), Relaxed);
                    ticket
                })
            });
        let ticket = warming_member.or_else(|| {
            let turn = match user {
                Some(user) => user.next().next().0 as u32 as usize,
                None => rotation.next_warm.fetch_add(1, Relaxed),
            };
            let members = (0..warm.len().min(MAX_OFFERS))
                .filter_map(|step| nth(warm, turn.wrapping_add(step)));
            members.filter(|member| !is_first(member)).find_map(|member| try_member(member, 0))
        });
        ticket.or(baseline)
    }

    fn rotation(&self, key: &str, elapsed: Duration) -> Option<Arc<Rotation>> {
        self.rotations.touch(key, elapsed).or_else(|| {
            let new = || Arc::new(Rotation { key: key.into(), ..Rotation::default() });
            self.rotations.get_or_insert(key, elapsed, new)
        })
    }

    fn lineup(&self, rotation: &Rotation, key: Option<&str>) -> Arc<Lineup> {
        // Read first, so that a change during the sorting leaves the lineup out of date.
        let version = Some(self.version.load(SeqCst));
        let lineup = &mut *rotation.lineup.lock();
        if lineup.version != version {
            let (warm, warming) = self.members().into_iter().partition(|it| it.is_warm(key));
            *lineup = Arc::new(Lineup { version, warming, warm });
        }
        lineup.clone()
    }

    fn home_of(&self, user: StableHash) -> Option<Arc<Destination>> {
        let members = self.members.lock();
        let ring = members.ring.as_ref()?;
        ring.range(user.next()..).chain(ring).next().map(|(_, member)| member.clone())
    }
}

fn nth(members: &[Arc<Destination>], turn: usize) -> Option<&Arc<Destination>> {
    members.get(turn.checked_rem(members.len())?)
}

fn points(name: &str) -> impl Iterator<Item = StableHash> {
    successors(Some(StableHash::of("", name)), |point| Some(point.next())).take(POINTS_PER_MEMBER)
}
