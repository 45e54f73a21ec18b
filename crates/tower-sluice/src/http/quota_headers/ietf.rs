//! The IETF draft's `RateLimit` and `RateLimit-Policy`, which are structured fields.

use std::time::Duration;

use http::HeaderMap;
use sfv::{BareItem, Item, List, ListEntry, Parameters, Parser};

use crate::{Quota, Unit};

/// A longer field is ignored.
const MAX_BYTES: usize = 1_024;

pub(super) fn quotas(headers: &HeaderMap) -> impl Iterator<Item = Quota> {
    items(headers, "ratelimit").filter_map(|item| {
        let mut policies = items(headers, "ratelimit-policy");
        let policy = policies.find(|it| it.bare_item == item.bare_item).map(|it| it.params);
        let policy = policy.unwrap_or_default();
        // Bytes and concurrent requests are not what a bucket's costs are known to count.
        let unit = policy.get("qu").and_then(BareItem::as_string);
        unit.is_none_or(|unit| matches!(unit.as_str(), "requests" | "request")).then_some(())?;
        let reset = count(&item.params, "t").or_else(|| count(&policy, "w"))?;
        let (limit, remaining) = (count(&policy, "q"), count(&item.params, "r")?);
        Some(Quota::window(Unit::Requests, limit, remaining, Duration::from_secs(reset)))
    })
}

fn items(headers: &HeaderMap, name: &'static str) -> impl Iterator<Item = Item> {
    let lines = headers.get_all(name).iter().filter(|line| line.len() <= MAX_BYTES);
    let lists = lines.filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok());
    lists.flatten().filter_map(|entry| match entry {
        ListEntry::Item(item) => Some(item),
        ListEntry::InnerList(_) => None,
    })
}

fn count(parameters: &Parameters, key: &str) -> Option<u64> {
    i64::from(parameters.get(key)?.as_integer()?).try_into().ok()
}
