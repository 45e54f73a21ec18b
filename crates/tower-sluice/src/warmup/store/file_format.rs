//! The state file: a line of JSON that describes and checksums a second, which has the records.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Record,
    format::{StoredPlan, StoredState, check_version, version_for},
};
use crate::warmup::model::Plan;

const FORMAT: &str = "tower-sluice warm-up state";

/// A layer's name, and a key.
pub(super) type Name = (Box<str>, Option<Box<str>>);
pub(super) type Records = BTreeMap<Name, Arc<Record>>;

#[derive(Serialize, Deserialize)]
struct Header {
    format: String,
    version: u32,
    #[serde(default)]
    crc32: u32,
}

#[derive(Serialize, Deserialize)]
struct Body {
    plans: Vec<StoredPlan>,
    warmups: Vec<Entry>,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    name: Box<str>,
    key: Option<Box<str>>,
    /// An index into the plans, which thousands of keys may share.
    plan: usize,
    state: StoredState,
}

pub(super) fn encode(records: Records) -> serde_json::Result<String> {
    let mut plans: Vec<Arc<Plan>> = Vec::new();
    let entry = |((name, key), record): (Name, Arc<Record>)| {
        let plan = plans.iter().rposition(|plan| *plan == record.plan).unwrap_or_else(|| {
            plans.push(record.plan.clone());
            plans.len() - 1
        });
        Entry { name, key, plan, state: StoredState::of(&record) }
    };
    let warmups: Vec<_> = records.into_iter().map(entry).collect();
    let plans: Vec<_> = plans.iter().map(|it| StoredPlan::of(it)).collect();
    let version = version_for(&plans, warmups.iter().map(|entry| &entry.state));
    let body = serde_json::to_string(&Body { plans, warmups })?;
    let header = Header { format: FORMAT.into(), version, crc32: crc32fast::hash(body.as_bytes()) };
    Ok(format!("{}\n{body}\n", serde_json::to_string(&header)?))
}

pub(super) fn decode(bytes: &[u8]) -> Result<Records, String> {
    let damaged = "it is corrupt or truncated";
    let text = str::from_utf8(bytes).map_err(|_| damaged)?.trim_start_matches('\u{feff}');
    let (header, body) = text.split_once('\n').ok_or(damaged)?;
    let header =
        serde_json::from_str(header).ok().filter(|header: &Header| header.format == FORMAT);
    let header = header.ok_or("it is corrupt, or not a warm-up's state file")?;
    check_version(header.version)?;
    if crc32fast::hash(body.trim_end().as_bytes()) != header.crc32 {
        return Err(format!("{damaged}: its checksum doesn't match"));
    }

    let Body { plans, warmups } =
        serde_json::from_str(body).map_err(|error| format!("{damaged}: {error}"))?;
    let plans = plans.into_iter().map(StoredPlan::into_plan).collect::<Result<Vec<_>, _>>()?;
    let record = |Entry { name, key, plan, state }| {
        let plan = plans.get(plan).ok_or("a warm-up's plan is missing")?;
        Ok(((name, key), Arc::new(state.into_record(plan.clone())?)))
    };
    warmups.into_iter().map(record).collect()
}
