//! Requests that hold turns, and locks, of several limiters at once.

use loom::future::block_on;
use tower::Layer;
use tower_sluice::{AdaptiveConcurrencyLimitLayer, concurrency::Fixed};

use crate::support::*;

fn one_at_a_time() -> AdaptiveConcurrencyLimitLayer {
    AdaptiveConcurrencyLimitLayer::builder().algorithm(Fixed::new(1)).grace(HOUR).build().unwrap()
}

#[test]
fn stacks_that_were_joined_in_opposite_orders_do_not_deadlock() {
    model(|_| {
        let (first, second, backend) = (one_at_a_time(), one_at_a_time(), Backend::default());
        let clients = [first.clone().and(second.clone()), second.and(first.clone())]
            .map(|stack| stack.layer(backend.clone()));
        let callers = clients.map(|client| spawn(move || block_on(try_call(&client, 0).unwrap())));
        callers.into_iter().for_each(|caller| caller.join().unwrap().unwrap());
        assert_eq!((backend.count(), backend.peak()), (2, 1));
        assert_eq!(first.handle().snapshot().in_flight, 0);
    });
}

#[test]
fn a_request_that_is_cancelled_with_a_turn_in_hand_passes_it_on() {
    model(|_| {
        let (first, second, backend) = (one_at_a_time(), one_at_a_time(), Backend::default());
        let permit = second.acquire().now().unwrap();
        let client = first.and(second).layer(backend.clone());
        let [mut holder, next] = [0, 1].map(|id| Box::pin(try_call(&client, id).unwrap()));
        assert!(futures_util::FutureExt::now_or_never(&mut holder).is_none());
        let (waits, frees) = (spawn(|| block_on(next)), spawn(|| drop(permit)));
        drop(holder);
        frees.join().unwrap();
        waits.join().unwrap().unwrap();
        assert_eq!(backend.requests(), [1]);
    });
}
