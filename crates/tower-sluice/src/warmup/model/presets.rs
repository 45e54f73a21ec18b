//! The default plan, an hour's rollout, and the schedules that mail providers publish.

use std::{sync::LazyLock, time::Duration};

use super::{Advance, Plan, Stage, stage::DAY};

const SENDGRID_HOURLY: [u64; 42] = [
    20, 28, 39, 55, 77, 108, 151, 211, 295, 413, 579, 810, 1_000, 1_587, 2_222, 3_111, 4_356,
    6_098, 8_583, 11_953, 16_734, 23_427, 32_798, 45_917, 64_284, 89_998, 125_997, 176_395,
    246_953, 345_735, 484_029, 677_640, 948_696, 1_328_175, 1_859_444, 2_603_222, 3_644_511,
    5_102_316, 7_143_242, 10_000_539, 14_000_754, 19_601_056,
];

const SPARKPOST_DAILY: [u64; 29] = [
    200, 500, 1_000, 2_000, 5_000, 10_000, 20_000, 40_000, 50_000, 75_000, 100_000, 150_000,
    200_000, 250_000, 325_000, 400_000, 500_000, 600_000, 750_000, 1_000_000, 1_250_000, 1_750_000,
    2_000_000, 3_000_000, 4_250_000, 5_000_000, 6_000_000, 7_500_000, 10_000_000,
];

const MAILTRAP_DAILY: [u64; 21] = [
    300, 390, 510, 660, 860, 1_100, 1_400, 1_900, 2_400, 3_200, 4_100, 5_400, 7_000, 9_100, 11_800,
    15_400, 20_000, 26_000, 33_700, 43_900, 57_000,
];

const MAILTRAP_HOURLY: [u64; 21] = [
    60, 80, 100, 130, 170, 220, 290, 380, 490, 640, 830, 1_100, 1_400, 1_800, 2_400, 3_100, 4_000,
    5_200, 6_700, 8_800, 11_400,
];

/// Each preset is made once, so that thousands of warm-ups share its stages.
macro_rules! shared {
    ($plan:expr) => {{
        static PLAN: LazyLock<Plan> = LazyLock::new(|| $plan);
        PLAN.clone()
    }};
}

impl Default for Plan {
    fn default() -> Self {
        shared!({
            let first = Stage::per_day(1_000).and_per_hour(200);
            Plan::unchecked((0..14).map(|index| first.scaled(1.5f64.powi(index))))
        })
    }
}

impl Plan {
    /// A rollout by percentage: 1, 5, 10, 25, 50 and 75 percent, for ten minutes each, and then all.
    ///
    /// Below about 17 requests a second it takes longer, since each stage needs 100 successes.
    pub fn one_hour() -> Self {
        shared!(Plan::unchecked([1.0, 5.0, 10.0, 25.0, 50.0, 75.0].map(Stage::percent)))
            .min_stage_length(Duration::from_secs(600))
    }

    /// SendGrid's schedule, from its "Warming Up an IP Address": hourly caps for 42 days, from 20
    /// to 19,601,056. It advances by the calendar, and starts again after 30 idle days.
    pub fn sendgrid() -> Self {
        shared!(Plan::unchecked(SENDGRID_HOURLY.map(Stage::per_hour)))
            .advance(Advance::Calendar)
            .step_back_when_idle(30 * DAY, SENDGRID_HOURLY.len())
    }

    /// SparkPost's schedule, from its "Getting Started with our Automated IP Warmup Feature":
    /// 29 daily caps, from 200 to 10,000,000. It advances by volume.
    pub fn sparkpost() -> Self {
        shared!(Plan::unchecked(SPARKPOST_DAILY.map(Stage::per_day)))
    }

    /// Mailtrap's schedule, from its "IP Warmup": daily and hourly caps for 21 days, from 300 to
    /// 57,000 a day. It advances by the calendar.
    pub fn mailtrap() -> Self {
        shared!(Plan::unchecked(
            MAILTRAP_DAILY
                .into_iter()
                .zip(MAILTRAP_HOURLY)
                .map(|(daily, hourly)| Stage::per_day(daily).and_per_hour(hourly))
        ))
        .advance(Advance::Calendar)
    }
}
