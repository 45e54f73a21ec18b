//! The fair order by itself, against what it promises.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::Fair;
use crate::{
    admission::{
        discipline::{Discipline, Entry, Exit},
        list::{Links, WaiterId},
    },
    class::{Class, Priority, TenantId, Weight},
    clock::Stamp,
};

fn class(tenant: usize, weight: f64, priority: Priority) -> Class {
    let (tenant, weight) = (TenantId::of(&tenant.to_string()), Weight::new("", weight).unwrap());
    Class { tenant: Some(tenant), weight, priority: Some(priority), ..Class::NONE }
}

fn tenant(number: usize) -> Class {
    class(number, 1.0, Priority::Normal)
}

#[derive(Default)]
struct Rig {
    fair: Fair,
    links: Links,
    waiting: BTreeMap<WaiterId, Entry>,
    joined: usize,
}

impl Rig {
    fn push(&mut self, class: Class, cost: u64) -> WaiterId {
        let entry = Entry {
            id: WaiterId::new(self.joined),
            class,
            cost: cost.into(),
            since: Stamp::default(),
        };
        self.joined += 1;
        self.waiting.insert(entry.id, entry);
        self.fair.push(entry, None, &mut self.links);
        entry.id
    }

    fn remove(&mut self, id: WaiterId, exit: Exit) -> Entry {
        let entry = self.waiting.remove(&id).unwrap();
        self.fair.remove(entry, exit, &mut self.links, &|id| self.waiting[&id].cost.total());
        entry
    }

    fn serve(&mut self) -> Option<Entry> {
        self.fair.next().map(|id| self.remove(id, Exit::Turn))
    }
}

#[test]
fn an_endless_stream_of_new_tenants_does_not_starve_an_old_one() {
    let mut rig = Rig::default();
    (0..100).for_each(|_| _ = rig.push(tenant(0), 1));
    (1..=9).for_each(|number| _ = rig.push(tenant(number), 1));
    let mut turns = 0;
    for number in 10..510 {
        if rig.serve().unwrap().class == tenant(0) {
            turns += 1;
        } else {
            rig.push(tenant(number), 1);
        }
    }
    assert_eq!(turns, 50);
}

#[test]
fn a_tenant_that_sends_one_large_request_at_a_time_gets_no_more_than_its_share() {
    let mut rig = Rig::default();
    (0..2_000).for_each(|_| _ = rig.push(tenant(0), 1));
    rig.push(tenant(1), 100);
    let mut large = 0;
    while let Some(entry) = rig.serve().filter(|_| rig.waiting.len() > 1) {
        if entry.cost.total() == 100 {
            large += 100;
            rig.push(tenant(1), 100);
        }
    }
    assert!((1_900..=2_000).contains(&large), "{large}");
}

proptest! {
    #[test]
    fn random_backlogs_are_served_in_proportion_to_their_weights(
        tenants in prop::collection::vec((0.1..10.0f64, 1..50u64), 2..8),
        seed: u64,
    ) {
        let (mut rig, mut rng) = (Rig::default(), fastrand::Rng::with_seed(seed));
        let class_of = |number: usize| class(number, tenants[number].0, Priority::Normal);
        for (number, &(_, most)) in tenants.iter().enumerate() {
            (0..3).for_each(|_| _ = rig.push(class_of(number), rng.u64(1..=most)));
        }
        let mut served = vec![0.0; tenants.len()];
        for _ in 0..1_000 {
            let entry = rig.serve().unwrap();
            let number = (0..tenants.len()).find(|&it| class_of(it) == entry.class).unwrap();
            served[number] += entry.cost.total() as f64 / tenants[number].0;
            rig.push(entry.class, rng.u64(1..=tenants[number].1));
        }
        // Nobody lags by more than one request of its own. The rest is the rounding of weights.
        let most = served.iter().copied().fold(0.0, f64::max);
        for (&(weight, largest), served) in tenants.iter().zip(served) {
            prop_assert!(most - served <= largest as f64 / weight + most * 1e-4);
        }
    }

    #[test]
    fn random_scripts_keep_priority_order_and_the_choice_of_whom_to_drop(
        script in prop::collection::vec((0..5u8, 0..6usize, 0..4usize, 0..9u64), 1..200),
    ) {
        let mut rig = Rig::default();
        for (action, number, band, cost) in script {
            match action {
                0..=2 => _ = rig.push(class(number, 1.0, Priority::ALL[band]), cost),
                3 => if let Some(served) = rig.serve() {
                    for other in rig.waiting.values() {
                        prop_assert!(other.class.priority <= served.class.priority);
                        prop_assert!(other.class != served.class || other.id > served.id);
                    }
                },
                _ => if let Some(&id) = rig.waiting.keys().nth(number) {
                    rig.remove(id, Exit::Dropped);
                },
            }
            let line = |class| rig.waiting.values().filter(move |it| it.class == class);
            let burden_of = |it: &Entry| (3 - it.class.priority() as u8, line(it.class).count());
            let dropped = rig.fair.least_deserving().map(|(_, id)| rig.waiting[&id]);
            prop_assert_eq!(dropped.as_ref().map(burden_of), rig.waiting.values().map(burden_of).max());
            prop_assert!(dropped.is_none_or(|it| line(it.class).all(|other| other.id <= it.id)));
            let listed = rig.fair.upcoming(usize::MAX, &rig.links);
            prop_assert_eq!((listed.len(), listed.first().copied()), (rig.waiting.len(), rig.fair.next()));
        }
    }

    #[test]
    fn random_newcomers_are_told_how_much_is_really_ahead(
        lines in prop::collection::vec((0..300usize, 0.5..4.0f64, 0..3usize), 1..12),
    ) {
        let mut rig = Rig::default();
        let class_of = |number: usize| class(number, lines[number].1, Priority::ALL[lines[number].2]);
        for (number, &(length, ..)) in lines.iter().enumerate() {
            (0..length).for_each(|_| _ = rig.push(class_of(number), 1));
        }
        let told = rig.waiting.len() as f64 - rig.fair.passed_by(class_of(0), 1).cost as f64;
        let newcomer = rig.push(class_of(0), 1);
        let ahead = std::iter::from_fn(|| rig.serve()).take_while(|it| it.id != newcomer).count();
        // Each line may be a part of one request off, as requests go whole.
        prop_assert!((told - ahead as f64).abs() <= 0.04 * told + lines.len() as f64, "{told} {ahead}");
    }
}
