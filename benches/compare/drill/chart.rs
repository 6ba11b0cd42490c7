//! Queries at the database, as bars on a logarithmic axis.

use std::fmt::Write;

use super::{Outcome, Way};
use crate::report::figure;

pub fn draw(failures: &[(&str, [Outcome; 3])]) -> String {
    let (mut body, mut y) = (String::new(), 44);
    let x = |queries: u64| 170.0 + 60.0 * (queries.max(1) as f64).log10();
    for (title, outcomes) in failures {
        y += 28;
        let _ = writeln!(body, r#"<text x="10" y="{y}" font-weight="bold">{title}</text>"#);
        for (way, outcome) in Way::ALL.into_iter().zip(outcomes) {
            y += 20;
            let colour = if way == Way::Seawall { "#1f77b4" } else { "#aab" };
            let (name, end, queries) = (way.name(), x(outcome.queries), outcome.queries);
            let (top, width, label) = (y - 12, end - x(1), end + 5.0);
            let (p99, errors) = (figure(outcome.p99_ms()), outcome.error_percent());
            let _ = writeln!(
                body,
                r#"<text x="20" y="{y}">{name}</text><rect x="170" y="{top}" width="{width:.0}" height="15" fill="{colour}"/><text x="{label:.0}" y="{y}">{queries}</text><text x="680" y="{y}" text-anchor="end">{p99} ms</text><text x="755" y="{y}" text-anchor="end">{errors:.1}%</text>"#
            );
        }
    }
    let mut axis = String::new();
    for (label, power) in ["1", "10", "100", "1k", "10k", "100k", "1M"].into_iter().zip(0..) {
        let at = x(10_u64.pow(power));
        let _ = writeln!(
            axis,
            r##"<text x="{at}" y="46" text-anchor="middle">{label}</text><path d="M{at} 52V{y}" stroke="#e4e4e4"/>"##
        );
    }
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 765 {}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22" font-size="14">Queries that reach PostgreSQL (logarithmic), and what honest clients see</text>
<text x="680" y="46" text-anchor="end">p99</text><text x="755" y="46" text-anchor="end">errors</text>
{axis}{body}</svg>
"#,
        y + 18
    )
}
