//! A CSV file of arrival times and sizes, as people export them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use serde::Deserialize;

use super::{load::read_text, values::words};

const MAX_MIB: u64 = 256;
/// A title or a comment may come before the header, up to this line.
const LAST_HEADER_LINE: usize = 50;
const DELIMITERS: [u8; 4] = *b",;\t|";

words!(TimeUnit { Seconds = "s", Millis = "ms", Micros = "us", Nanos = "ns" });

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trace {
    file: PathBuf,
    /// The names of the columns.
    time: String,
    size: Option<String>,
    time_unit: Option<TimeUnit>,
    #[serde(skip)]
    pub arrivals: Arc<[Arrival]>,
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// From the earliest row.
    pub at: Duration,
    /// As a multiple of the mean size.
    pub size: Option<f64>,
}

/// Times of different kinds have no common origin, so a file must keep to one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TimeKind {
    Number(TimeUnit),
    Zoned,
    Local,
}

impl Trace {
    /// Reads the file, which is relative to `directory`.
    pub fn load(&mut self, directory: &Path) -> Result<()> {
        let path = directory.join(&self.file);
        let text = read_text(&path, MAX_MIB);
        let text = text.with_context(|| format!("can't read {}", path.display()))?;
        self.arrivals = self.parse(&text).with_context(|| format!("in {}", path.display()))?;
        Ok(())
    }

    fn parse(&self, text: &str) -> Result<Arc<[Arrival]>> {
        let text = &text.replace("\r\n", "\n").replace('\r', "\n");
        let (delimiter, header_line, header) = self.find_header(text)?;
        let time_column = column(&header, &self.time)?;
        let size_column = self.size.as_ref().map(|name| column(&header, name)).transpose()?;
        let body: String = text.split_inclusive('\n').skip(header_line).collect();
        let mut first_kind = None;
        let mut rows = Vec::new();
        for record in records(&body, delimiter) {
            let record = record?;
            if record.iter().all(str::is_empty) {
                continue;
            }
            let mut read_row = || {
                ensure!(
                    record.iter().skip(header.len()).all(str::is_empty),
                    "it has more cells than the header; quote any that contain the delimiter"
                );
                let cell = |column| record.get(column).unwrap_or_default();
                let (nanos, kind) = self.read_time(cell(time_column))?;
                ensure!(
                    *first_kind.get_or_insert(kind) == kind,
                    "the time {:?} is not in the form or unit of the first row's",
                    excerpt(cell(time_column))
                );
                Ok((nanos, size_column.map(|it| read_size(cell(it))).transpose()?))
            };
            rows.push(read_row().with_context(|| {
                // A record's position is before the blank lines that lead up to it.
                let start = record.position().map_or(0, |it| it.byte() as usize);
                let blanks = body[start..].len() - body[start..].trim_start().len();
                format!("line {}", header_line + 1 + body[..start + blanks].matches('\n').count())
            })?);
        }

        rows.sort_by(|a, b| a.partial_cmp(b).expect("sizes are finite"));
        let (origin, _) = *rows.first().context("it has no rows below the header")?;
        let mean_size = rows.iter().filter_map(|row| row.1).sum::<f64>() / rows.len() as f64;
        ensure!(size_column.is_none() || mean_size > 0.0, "every size is 0");
        let arrival = |&(nanos, size): &(i128, Option<f64>)| Arrival {
            at: Duration::from_nanos(u64::try_from(nanos - origin).unwrap_or(u64::MAX)),
            size: size.map(|size| size / mean_size),
        };
        Ok(rows.iter().map(arrival).collect())
    }

    /// The first line that has the time's column under some delimiter, counted from 1.
    fn find_header(&self, text: &str) -> Result<(u8, usize, StringRecord)> {
        for (line, number) in text.lines().zip(1..=LAST_HEADER_LINE) {
            let splits = DELIMITERS.into_iter().filter_map(|delimiter| {
                let header = records(line, delimiter).next()?.ok()?;
                header
                    .iter()
                    .any(|it| is_named(it, &self.time))
                    .then_some((delimiter, number, header))
            });
            // With one column, any delimiter fits. The last is the least likely to be in a time.
            if let Some(found) = splits.max_by_key(|(.., header)| header.len()) {
                return Ok(found);
            }
        }
        let first: String =
            text.trim_start().lines().take(1).flat_map(str::chars).take(200).collect();
        bail!("no header has the column `{}`; the file begins with {first:?}", self.time)
    }

    /// In nanoseconds.
    fn read_time(&self, text: &str) -> Result<(i128, TimeKind)> {
        if let Some(number) = number(&text.replace(',', ".")) {
            // As epoch seconds, the smallest of the larger numbers would be in the year 5138.
            let unit = self.time_unit.unwrap_or(match number {
                ..1e11 => TimeUnit::Seconds,
                ..1e14 => TimeUnit::Millis,
                ..1e17 => TimeUnit::Micros,
                _ => TimeUnit::Nanos,
            });
            let scale: i128 = match unit {
                TimeUnit::Seconds => 1_000_000_000,
                TimeUnit::Millis => 1_000_000,
                TimeUnit::Micros => 1_000,
                TimeUnit::Nanos => 1,
            };
            let fraction = (number.fract() * scale as f64).round() as i128;
            return Ok((number as i128 * scale + fraction, TimeKind::Number(unit)));
        }
        let text = text.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-");
        if let Ok(time) = text.parse::<jiff::Timestamp>() {
            return Ok((time.as_nanosecond(), TimeKind::Zoned));
        }
        let local = text.parse::<jiff::civil::DateTime>().map_err(|_| {
            anyhow!(
                "found the time {:?}, but it must be a number, or in ISO form like \
                 2024-05-31 14:05:09.250",
                excerpt(&text)
            )
        })?;
        Ok((local.duration_since(jiff::civil::DateTime::ZERO).as_nanos(), TimeKind::Local))
    }
}

fn records(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true).trim(Trim::All);
    builder.from_reader(text.as_bytes()).into_records()
}

fn is_named(cell: &str, name: &str) -> bool {
    cell.to_lowercase() == name.trim().to_lowercase()
}

fn column(header: &StringRecord, name: &str) -> Result<usize> {
    let mut matches = header.iter().enumerate().filter(|(_, cell)| is_named(cell, name));
    let names = || header.iter().take(40).map(excerpt).collect::<Vec<_>>().join("`, `");
    let (index, _) = matches
        .next()
        .with_context(|| format!("there is no column `{name}`, only `{}`", names()))?;
    ensure!(matches.next().is_none(), "there are two columns `{name}`");
    Ok(index)
}

fn number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|it| (0.0..1e20).contains(it))
}

fn read_size(text: &str) -> Result<f64> {
    // A comma before three digits may be a decimal mark or may group thousands.
    let is_ambiguous = text.rsplit_once(',').is_some_and(|(_, digits)| digits.len() == 3);
    number(&text.replace(',', ".")).filter(|_| !is_ambiguous).with_context(|| {
        format!(
            "found the size {:?}, but it must be a number of 0 or more, with no unit and no \
             thousands separator",
            excerpt(text)
        )
    })
}

fn excerpt(text: &str) -> String {
    text.chars().take(40).collect()
}
