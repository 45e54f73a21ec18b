//! Plans in config files.

use std::time::Duration;

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess},
};

use super::{
    read::{Setting, root, table},
    scalar::{Scalar, percentage, words},
    set,
};
use crate::{
    InvalidSetting,
    leaky_bucket::Rate,
    warmup::{Advance, Ending, Plan, Stage, Windows},
};

#[derive(Clone, Debug, PartialEq)]
struct Preset(Plan);

words!(Preset, "default, one_hour, sendgrid, sparkpost or mailtrap", {
    "default" => Self(Plan::default()),
    "one_hour" => Self(Plan::one_hour()),
    "sendgrid" => Self(Plan::sendgrid()),
    "sparkpost" => Self(Plan::sparkpost()),
    "mailtrap" => Self(Plan::mailtrap()),
});
words!(Advance, "volume or calendar", { "volume" => Self::Volume, "calendar" => Self::Calendar });
words!(Windows, "fixed or sliding", { "fixed" => Self::Fixed, "sliding" => Self::Sliding });
words!(Ending, "all_dedicated or keep_last_cap", {
    "all_dedicated" => Self::AllDedicated,
    "keep_last_cap" => Self::KeepLastCap,
});

/// A rate with no burst and no unit of its own, since a stage could honour neither.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Cap(Rate);

impl Scalar for Cap {
    const ALLOWED: &'static str =
        "a cap such as 350/h or 5 per minute, above 0, with no burst or unit";
    const MAX_COUNT: usize = <Rate as Scalar>::MAX_COUNT;

    fn parse(text: &str) -> Option<Self> {
        Rate::parse(text).filter(|it| *it == Rate::new(it.quota(), it.period())).map(Self)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Percent(f64);

impl Scalar for Percent {
    const ALLOWED: &'static str = "a percentage, such as 5 or 0.5%";

    fn parse(text: &str) -> Option<Self> {
        percentage(text).or_else(|| f64::parse(text)).map(Self)
    }
}

table! {
    struct StageTable {
        percent: Percent,
        per_hour: u64,
        per_day: u64,
        caps: Vec<Cap>,
        min_length: Duration,
    }
}

fn stage_of(percent: Option<f64>, caps: impl IntoIterator<Item = Rate>) -> Option<Stage> {
    Stage::of(percent, caps.into_iter().map(|cap| (cap.quota(), cap.period())))
}

impl Setting for Stage {
    const ALLOWED: &'static str = "a cap such as 350/h with no burst or unit, a percentage such as 5%, \
                                   or a table with percent, per_hour, per_day or caps";
    const MAX_COUNT: usize = 10_000;

    fn from_text(text: &str) -> Option<Self> {
        stage_of(percentage(text), Cap::parse(text).map(|cap| cap.0))
    }

    fn from_table<'de, A: MapAccess<'de>>(key: &str, table: A) -> Result<Self, A::Error> {
        let StageTable { percent, per_hour, per_day, caps, min_length } =
            StageTable::from_table(key, table)?;
        let hourly = per_hour.map(|cap| Rate::new(cap, Duration::from_secs(3_600)));
        let daily = per_day.map(|cap| Rate::new(cap, Duration::from_secs(86_400)));
        let caps = caps.into_iter().flatten().map(|cap| cap.0).chain(hourly).chain(daily);
        let stage = stage_of(percent.map(|it| it.0), caps);
        let stage = stage.ok_or_else(|| {
            Error::custom(format_args!("`{key}` needs percent, per_hour, per_day or caps"))
        })?;
        Ok(set(stage, min_length, Self::min_length))
    }
}

table! {
    struct Exponential {
        first: Stage,
        factor: f64,
        stages: usize,
    }
}

table! {
    struct PlanTable {
        preset: Preset,
        stages: Vec<Stage>,
        exponential: Exponential,
        min_stage_length: Duration,
        min_successes: u64,
        advance: Advance,
        windows: Windows,
        ending: Ending,
        start_at: usize,
        idle_spell: Duration,
        idle_step_back: usize,
        revision: u64,
    }
}

impl PlanTable {
    fn into_plan(self) -> Result<Plan, InvalidSetting> {
        let invalid =
            |key, found, allowed| Err(InvalidSetting::new(key, format_args!("{found}"), allowed));
        let mut plan = match (self.preset, self.stages, self.exponential) {
            (None, None, None) => Ok(Plan::default()),
            (Some(Preset(plan)), None, None) => Ok(plan),
            (None, Some(stages), None) => Plan::new(stages),
            (
                None,
                None,
                Some(Exponential {
                    first: Some(first),
                    factor: Some(factor),
                    stages: Some(stages),
                }),
            ) => Plan::exponential(first, factor, stages),
            (None, None, Some(_)) => {
                invalid("exponential", "incomplete", "a table with first, factor and stages")
            }
            _ => {
                invalid("plan", "ambiguous", "given by only one of preset, stages and exponential")
            }
        }?;
        plan = set(plan, self.min_stage_length, Plan::min_stage_length);
        plan = set(plan, self.min_successes, Plan::min_successes);
        plan = set(plan, self.advance, Plan::advance);
        plan = set(plan, self.windows, Plan::windows);
        plan = set(plan, self.ending, Plan::ending);
        plan = set(plan, self.start_at, Plan::start_at);
        plan = set(plan, self.revision, Plan::revision);
        plan.idle_spell = self.idle_spell.unwrap_or(plan.idle_spell);
        plan.idle_stages = self.idle_step_back.unwrap_or(plan.idle_stages);
        plan.validate().map(|()| plan)
    }
}

impl Setting for Plan {
    const ALLOWED: &'static str =
        "default, one_hour, sendgrid, sparkpost, mailtrap or a table of settings";

    fn from_text(text: &str) -> Option<Self> {
        Preset::parse(text).map(|Preset(plan)| plan)
    }

    fn from_table<'de, A: MapAccess<'de>>(key: &str, table: A) -> Result<Self, A::Error> {
        PlanTable::from_table(key, table)?.into_plan().map_err(Error::custom)
    }
}

/// A plan is the name of a preset, or a table. See the manual's page on configuration.
impl<'de> Deserialize<'de> for Plan {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        root("plan", deserializer, || None)
    }
}
