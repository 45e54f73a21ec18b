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

/// If no warm member is this near on the ring, a sticky user's is picked from the list of them.
const MAX_RING_STEPS: usize = 32;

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
        let length = format!("a name of {} bytes", name.len());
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
        let mut offers = Offers { key, offer, elapsed, is_ready, baseline: None };
        let home = user.and_then(|user| self.follow_ring(user, |_| true));
        let (first, weight) = match &home {
            Some(home) => (Some(home), warming.len() + warm.len()),
            None => (nth(warming, rotation.next_warming.fetch_add(1, Relaxed)), warming.len()),
        };
        if gate != Gate::Open {
            first.filter(|_| gate == Gate::Paused).inspect(|member| member.hold(key, elapsed));
            return None;
        }
        let ticket = first.and_then(|member| offers.make(member, weight));
        let ticket = ticket.or_else(|| match (user, first) {
            (None, Some(first)) => rotation.offer_to_hungry(warming, first, &mut offers),
            _ => None,
        });
        let ticket = ticket.or_else(|| {
            // The next warm member on the ring had this user before the user's own member came.
            let user = user.filter(|_| !warm.is_empty());
            let previous = user.and_then(|user| self.follow_ring(user, |it| it.is_warm(key)));
            let turn = match user {
                Some(user) => user.next().next().0 as u32 as usize,
                None => rotation.next_warm.fetch_add(1, Relaxed),
            };
            let others = (0..warm.len()).filter_map(|step| nth(warm, turn.wrapping_add(step)));
            let is_untried = |member: &&_| first.is_none_or(|first| !Arc::ptr_eq(first, member));
            let members = previous.iter().chain(others).filter(is_untried);
            members.take(MAX_OFFERS).find_map(|member| offers.make(member, 0))
        });
        ticket.or_else(|| offers.baseline.take())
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

    /// The first member from the user's point on that `is_wanted`, if that is near.
    fn follow_ring(
        &self,
        user: StableHash,
        is_wanted: impl Fn(&Destination) -> bool,
    ) -> Option<Arc<Destination>> {
        let members = self.members.lock();
        let ring = members.ring.as_ref()?;
        let mut near = ring.range(user.next()..).chain(ring).take(MAX_RING_STEPS);
        near.find(|(_, member)| is_wanted(member)).map(|(_, member)| member.clone())
    }
}

/// One request on its way from member to member.
struct Offers<'a, F> {
    key: Option<&'a str>,
    offer: Offer,
    elapsed: Duration,
    is_ready: &'a mut F,
    /// If it goes to shared, the first member that declined it is compared with its outcome.
    baseline: Option<Ticket>,
}

impl<F: FnMut(&Destination) -> bool> Offers<'_, F> {
    /// A percentage is met by first offers alone, so later ones have a `weight` of 0.
    fn make(&mut self, member: &Destination, weight: usize) -> Option<Ticket> {
        member.start();
        let offer = Offer { weight: weight as f64, ..self.offer };
        let ticket = member.offer(self.key, offer, self.elapsed, self.is_ready)?;
        match (ticket.backend(), &self.baseline) {
            (Backend::Dedicated, _) => return Some(ticket),
            (Backend::Shared, Some(_)) => ticket.refund(),
            (Backend::Shared, None) => self.baseline = Some(ticket),
        }
        None
    }
}

impl<F> Drop for Offers<'_, F> {
    fn drop(&mut self) {
        if let Some(unused) = self.baseline.take() {
            unused.refund();
        }
    }
}

impl Rotation {
    /// Stays with a member for as long as it takes what is offered.
    fn offer_to_hungry(
        &self,
        warming: &[Arc<Destination>],
        declined: &Arc<Destination>,
        offers: &mut Offers<'_, impl FnMut(&Destination) -> bool>,
    ) -> Option<Ticket> {
        (1..warming.len().min(MAX_OFFERS)).find_map(|_| {
            let mut turn = self.hungry.load(Relaxed);
            turn += usize::from(Arc::ptr_eq(declined, nth(warming, turn)?));
            let ticket = offers.make(nth(warming, turn)?, 0);
            self.hungry.store((turn + usize::from(ticket.is_none())) % warming.len(), Relaxed);
            ticket
        })
    }
}

fn nth(members: &[Arc<Destination>], turn: usize) -> Option<&Arc<Destination>> {
    members.get(turn.checked_rem(members.len())?)
}

fn points(name: &str) -> impl Iterator<Item = StableHash> {
    successors(Some(StableHash::of("", name)), |point| Some(point.next())).take(POINTS_PER_MEMBER)
}
