//! SVG plots of a run.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result};
use plotters::{coord::Shift, prelude::*};

use crate::{
    measure::{Measure, Stretch},
    report::Preview,
    run::{Recording, Sample},
    scenario::Scenario,
};

const WIDTH: u32 = 900;
const PANEL_HEIGHT: u32 = 150;
const FONT: &str = "sans-serif";
const COLOURS: [RGBColor; 2] = [RGBColor(0, 114, 178), RGBColor(230, 159, 0)];

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Line = (&'static str, Vec<(f64, f64)>);

pub fn draw(
    path: &Path,
    scenario: &Scenario,
    recording: &Recording,
    preview: Option<&Preview>,
) -> Result<()> {
    let (unit, unit_name) = match scenario.duration.0.as_secs() {
        ..7_200 => (1.0, "seconds"),
        7_200..259_200 => (3_600.0, "hours"),
        _ => (86_400.0, "days"),
    };
    let x = |time: Duration| time.as_secs_f64() / unit;
    let samples = &recording.samples;
    let level =
        |read: fn(&Sample) -> usize| samples.iter().map(|it| (x(it.at), read(it) as f64)).collect();
    let figure = |measure, scale: f64| {
        let point = |pair: &[Sample]| {
            Some((
                x(pair[1].at),
                scale
                    * Stretch::new(scenario, recording, pair[0].at, pair[1].at).measure(measure)?,
            ))
        };
        samples.windows(2).filter_map(point).collect()
    };

    let mut panels: Vec<(&str, Vec<Line>)> = Vec::new();
    if scenario.backend.is_some() {
        let limit = scenario.limit.map(|_| ("limit", level(|it| it.limit)));
        let in_flight = ("in flight", level(|it| it.backend.in_flight));
        panels.push(("requests", [in_flight].into_iter().chain(limit).collect()));
        panels.push(("latency / unloaded", vec![("", figure(Measure::Latency, 1.0))]));
        panels.push(("% of capacity", vec![("goodput", figure(Measure::Goodput, 100.0))]));
        // Saturating callers always fill the layers' queue, which would flatten the backend's.
        let waiting =
            scenario.traffic.is_open_loop().then(|| ("in the layers", level(|it| it.waiting)));
        panels.push((
            "queue",
            [("in the backend", level(|it| it.backend.queued))]
                .into_iter()
                .chain(waiting)
                .collect(),
        ));
    }
    if scenario.warmup.is_some() {
        panels.push(("% dedicated", vec![("", figure(Measure::Dedicated, 100.0))]));
    }

    let algorithm = scenario.limit.map(|limit| format!(": {}", limit.algorithm.word()));
    let lines_height = PANEL_HEIGHT * panels.len() as u32;
    let height = lines_height + if preview.is_some() { 2 * PANEL_HEIGHT } else { 0 } + 30;
    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (WIDTH, height)).into_drawing_area();
        root.fill(&WHITE)?;
        let body = root
            .titled(&format!("{}{}", scenario.name, algorithm.unwrap_or_default()), (FONT, 20))?;
        let (top, bottom) = body.split_vertically(lines_height);
        for (area, (label, lines)) in top.split_evenly((panels.len(), 1)).iter().zip(panels) {
            draw_lines(area, label, lines, x(scenario.duration.0), unit_name)?;
        }
        if let Some(preview) = preview {
            draw_stages(&bottom, preview)?;
        }
        root.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("can't write {}", path.display()))
}

fn draw_lines(area: &Area<'_>, label: &str, lines: Vec<Line>, end: f64, unit: &str) -> Result<()> {
    let highest = lines.iter().flat_map(|(_, points)| points).map(|&(_, y)| y).fold(1.0, f64::max);
    let mut chart = frame(area).build_cartesian_2d(0.0..end, 0.0..1.15 * highest)?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).y_labels(5).y_desc(label).x_desc(unit);
    mesh.x_label_formatter(&short).y_label_formatter(&short).label_style((FONT, 13)).draw()?;
    let has_names = lines.iter().any(|(name, _)| !name.is_empty());
    for ((name, points), colour) in lines.into_iter().zip(COLOURS) {
        let series = chart.draw_series(LineSeries::new(points, colour.stroke_width(1)))?;
        series
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
    }
    if has_names {
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::LowerRight)
            .background_style(WHITE.mix(0.85))
            .label_font((FONT, 13))
            .draw()?;
    }
    Ok(())
}

/// Each stage's cap beside the most that was sent in one of its windows.
fn draw_stages(area: &Area<'_>, preview: &Preview) -> Result<()> {
    let highest = preview.stages.iter().map(|row| row.cap as f64).fold(10.0, f64::max);
    let last = preview.stages.iter().map(|row| row.stage as f64).fold(0.0, f64::max);
    let mut chart =
        frame(area).build_cartesian_2d(-0.6..last + 0.6, (1.0..2.0 * highest).log_scale())?;
    let whole = |stage: &f64| if stage.fract() == 0.0 { short(stage) } else { String::new() };
    let mut mesh = chart.configure_mesh();
    mesh.disable_x_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .x_desc("stage")
        .y_desc("per window");
    mesh.x_labels(20)
        .x_label_formatter(&whole)
        .y_label_formatter(&short)
        .label_style((FONT, 13))
        .draw()?;
    for (name, colour, offset) in
        [("planned", COLOURS[0], -0.4), ("sent, in the best window", COLOURS[1], 0.0)]
    {
        let bars = preview.stages.iter().map(|row| {
            let (left, value) = (
                row.stage as f64 + offset,
                if offset < 0.0 { row.cap as f64 } else { row.best_sent },
            );
            Rectangle::new([(left, 1.0), (left + 0.4, value.max(1.0))], colour.filled())
        });
        chart
            .draw_series(bars)?
            .label(name)
            .legend(move |(x, y)| Rectangle::new([(x, y - 5), (x + 12, y + 5)], colour.filled()));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend
        .position(SeriesLabelPosition::UpperLeft)
        .background_style(WHITE.mix(0.85))
        .label_font((FONT, 13))
        .draw()?)
}

fn frame<'a, 'b>(area: &'a Area<'b>) -> ChartBuilder<'a, 'a, SVGBackend<'b>> {
    let mut builder = ChartBuilder::on(area);
    builder.margin(4).margin_right(20).x_label_area_size(32).y_label_area_size(70);
    builder
}

fn short(value: &f64) -> String {
    ((value * 1e3).round() / 1e3).to_string()
}
