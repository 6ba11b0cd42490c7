//! Markdown tables, printed a row at a time, and a chart of all the ratios.

use std::fmt::Write;

use crate::{
    plan::{Scene, Workload},
    support::Kind,
};

#[derive(Clone, Copy)]
pub enum Better {
    Higher,
    Lower,
}

pub struct Row {
    name: String,
    unit: &'static str,
    better: Better,
    /// Seawall's, then each peer's.
    figures: Vec<(String, f64)>,
    target: Option<f64>,
    extras: Vec<(&'static str, String)>,
}

impl Row {
    pub fn new(
        name: &str,
        unit: &'static str,
        better: Better,
        figures: impl IntoIterator<Item = (String, f64)>,
        target: Option<f64>,
    ) -> Self {
        let figures = figures.into_iter().collect();
        Self { name: name.to_owned(), unit, better, figures, target, extras: Vec::new() }
    }

    pub fn of_servers(
        scene: &Scene,
        workload: &Workload,
        unit: &'static str,
        better: Better,
        figures: impl IntoIterator<Item = f64>,
    ) -> Self {
        let (idle, servers): (Vec<_>, Vec<_>) =
            scene.servers.keys().zip(figures).partition(|(kind, _)| **kind == Kind::Idle);
        let named = servers.iter().map(|(kind, figure)| (format!("{kind:?}"), *figure));
        let row = Self::new(&workload.name, unit, better, named, workload.target);
        idle.into_iter().fold(row, |row, (_, most)| {
            row.beside("Idle server", [figure(most)])
                .beside("Ratio to it", [format!("{:.2}x", servers[0].1 / most)])
        })
    }

    /// Adds a column with a cell for each contender.
    pub fn beside(mut self, title: &'static str, cells: impl IntoIterator<Item = String>) -> Self {
        self.extras.push((title, cells.into_iter().collect::<Vec<_>>().join(" / ")));
        self
    }

    /// How many times better Seawall is than the best peer.
    fn ratio(&self) -> Option<f64> {
        let ours = self.figures[0].1;
        let ratios = self.figures[1..].iter().map(|&(_, theirs)| match self.better {
            Better::Higher => ours / theirs,
            Better::Lower => theirs / ours,
        });
        ratios.reduce(f64::min)
    }

    fn misses_target(&self) -> bool {
        self.ratio().zip(self.target).is_some_and(|(ratio, target)| ratio < target)
    }

    fn columns(&self) -> (Vec<String>, Vec<String>) {
        let mut columns = vec![("Workload".to_owned(), self.name.clone())];
        for (name, number) in &self.figures {
            columns.push((format!("{name} {}", self.unit), figure(*number)));
        }
        if let Some(ratio) = self.ratio() {
            let missed = if self.misses_target() { " missed" } else { "" };
            let target = self.target.map_or(String::new(), |target| format!("{target}x{missed}"));
            columns.push(("Ratio".to_owned(), format!("**{ratio:.2}x**")));
            columns.push(("Target".to_owned(), target));
        }
        columns.extend(self.extras.iter().map(|(title, cell)| (title.to_string(), cell.clone())));
        columns.into_iter().unzip()
    }
}

#[derive(Default)]
pub struct Report {
    sections: Vec<(String, Vec<Row>)>,
}

impl Report {
    pub fn open(&mut self, title: &str) {
        println!("### {title}");
        self.sections.push((title.to_owned(), Vec::new()));
    }

    pub fn add(&mut self, row: Row) {
        let (_, rows) = self.sections.last_mut().expect("an open section");
        let (titles, cells) = row.columns();
        if rows.last().is_none_or(|last| last.columns().0 != titles) {
            println!("\n| {} |\n|---|{}", titles.join(" | "), "--:|".repeat(titles.len() - 1));
        }
        println!("| {} |", cells.join(" | "));
        rows.push(row);
    }

    pub fn close(&self) {
        let (_, rows) = self.sections.last().expect("an open section");
        let logarithms: Vec<_> = rows.iter().filter_map(Row::ratio).map(f64::ln).collect();
        if logarithms.len() > 2 {
            let mean = (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp();
            println!("\nGeometric mean of the ratios: {mean:.2}x.");
        }
        println!();
    }

    /// One bar a row, on a logarithmic axis that starts from 1x.
    pub fn chart(&self) -> String {
        const LINE: usize = 18;
        let x = |ratio: f64| 420.0 + 70.0 * ratio.clamp(0.25, 16.0).log2();
        let (mut body, mut y) = (String::new(), 2 * LINE + 8);
        for (title, rows) in &self.sections {
            if rows.iter().all(|row| row.ratio().is_none()) {
                continue;
            }
            y += LINE + 8;
            let _ =
                writeln!(body, r#"<text x="10" y="{y}" font-weight="bold">{}</text>"#, xml(title));
            for (row, ratio) in rows.iter().filter_map(|row| Some((row, row.ratio()?))) {
                y += LINE;
                let (left, right) = (x(ratio.min(1.0)), x(ratio.max(1.0)));
                let (top, width, name) = (y - 11, right - left, xml(&row.name));
                let colour = if ratio < 1.0 { "#d9822b" } else { "#1f77b4" };
                let _ = writeln!(
                    body,
                    r#"<text x="20" y="{y}">{name}</text><rect x="{left:.0}" y="{top}" width="{width:.0}" height="13" fill="{colour}"/><text x="755" y="{y}" text-anchor="end">{ratio:.2}x</text>"#
                );
            }
        }
        let mut axis = String::new();
        for ratio in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
            let at = x(ratio);
            let _ = writeln!(
                axis,
                r##"<text x="{at}" y="42" text-anchor="middle">{ratio}x</text><path d="M{at} 48V{y}" stroke="#ddd"/>"##
            );
        }
        let height = y + LINE;
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 765 {height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="20" font-size="14">Seawall against the best peer. Further right is better.</text>
{axis}{body}</svg>
"#
        )
    }
}

fn xml(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

/// At least three significant digits.
pub fn figure(number: f64) -> String {
    let decimals = (2.0 - number.abs().log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{number:.decimals$}")
}

pub fn median(numbers: impl IntoIterator<Item = f64>) -> f64 {
    let mut numbers: Vec<_> = numbers.into_iter().collect();
    numbers.sort_by(f64::total_cmp);
    numbers[numbers.len() / 2]
}
