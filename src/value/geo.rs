//! Places on Earth as sorted-set scores, and which ranges of scores can hold those in an area.
//!
//! A score interleaves 26 bits of longitude with 26 of latitude, so each cell of a coarser grid is
//! one range of scores. The constants and the order of the arithmetic give the digits Redis gives.

use std::{f64::consts::PI, ops::Range};

const PRECISION: u32 = 26;
const EARTH_RADIUS_METRES: f64 = 6_372_797.560_856;
const HALF_EQUATOR_METRES: f64 = 20_037_726.37;
const LONGITUDE: Axis = Axis { limit: 180.0 };
/// Where the Web Mercator projection ends.
const LATITUDE: Axis = Axis { limit: 85.051_128_78 };
/// What textual geohashes divide.
const FULL_LATITUDE: Axis = Axis { limit: 90.0 };

/// Degrees from `-limit` to `limit`, divided into `1 << bits` strips.
#[derive(Clone, Copy)]
struct Axis {
    limit: f64,
}

impl Axis {
    fn strip(self, degrees: f64, bits: u32) -> u32 {
        ((degrees + self.limit) / (2.0 * self.limit) * f64::from(1 << bits)) as u32
    }

    fn span(self, strip: u32, bits: u32) -> Range<f64> {
        let edge =
            |strip| -self.limit + f64::from(strip) / f64::from(1 << bits) * (2.0 * self.limit);
        edge(strip)..edge(strip.wrapping_add(1))
    }

    fn middle(self, strip: u32) -> f64 {
        let span = self.span(strip, PRECISION);
        ((span.start + span.end) / 2.0).clamp(-self.limit, self.limit)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Point {
    pub(crate) longitude: f64,
    pub(crate) latitude: f64,
}

impl Point {
    pub(crate) fn is_on_the_map(self) -> bool {
        self.longitude.abs() <= LONGITUDE.limit && self.latitude.abs() <= LATITUDE.limit
    }

    pub(crate) fn score(self) -> f64 {
        Cell::around(self, PRECISION).scores().start
    }

    pub(crate) fn from_score(score: f64) -> Self {
        let code = if score < 0.0 { score as i64 as u64 } else { score as u64 };
        Self {
            longitude: LONGITUDE.middle(gather(code >> 1)),
            latitude: LATITUDE.middle(gather(code)),
        }
    }

    /// The standard geohash. Scores hold too few bits for its last letter, which is always `0`.
    pub(crate) fn geohash(self) -> [u8; 11] {
        const ALPHABET: &[u8; 32] = b"0123456789bcdefghjkmnpqrstuvwxyz";
        let column = LONGITUDE.strip(self.longitude, PRECISION);
        let code = spread(column) << 1 | spread(FULL_LATITUDE.strip(self.latitude, PRECISION));
        let letter = |at: usize| if at < 10 { code >> (47 - 5 * at) & 31 } else { 0 };
        std::array::from_fn(|at| ALPHABET[letter(at) as usize])
    }

    /// By the haversine formula.
    pub(crate) fn metres_to(self, other: Self) -> f64 {
        let across = ((radians(other.longitude) - radians(self.longitude)) / 2.0).sin();
        if across == 0.0 {
            return self.metres_along_meridian_to(other);
        }
        let (from, to) = (radians(self.latitude), radians(other.latitude));
        let along = ((to - from) / 2.0).sin();
        let haversine = along * along + from.cos() * to.cos() * across * across;
        2.0 * EARTH_RADIUS_METRES * haversine.sqrt().asin()
    }

    fn metres_along_meridian_to(self, other: Self) -> f64 {
        EARTH_RADIUS_METRES * (radians(other.latitude) - radians(self.latitude)).abs()
    }
}

/// In metres.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Shape {
    Circle { radius: f64 },
    Rectangle { width: f64, height: f64 },
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Area {
    pub(crate) centre: Point,
    pub(crate) shape: Shape,
}

impl Area {
    /// The metres from the centre to `point`, if that is inside.
    pub(crate) fn distance_inside(&self, point: Point) -> Option<f64> {
        let north_or_south = point.metres_along_meridian_to(self.centre);
        match self.shape {
            // The margin covers rounding; most far points are spared the trigonometry.
            Shape::Circle { radius } if north_or_south > radius + 1.0 => None,
            Shape::Circle { radius } => Some(self.centre.metres_to(point)).filter(|d| *d <= radius),
            Shape::Rectangle { width, height } => {
                let abreast = Point { latitude: point.latitude, ..self.centre };
                let inside =
                    north_or_south <= height / 2.0 && point.metres_to(abreast) <= width / 2.0;
                inside.then(|| self.centre.metres_to(point))
            }
        }
    }

    /// Disjoint ranges of scores that cover the area: the centre's cell, and those around it that
    /// the area reaches.
    pub(crate) fn score_ranges(&self) -> Vec<Range<f64>> {
        const AROUND: [(i32, i32); 9] =
            [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0), (1, 1), (-1, 1), (1, -1), (-1, -1)];
        let (longitudes, latitudes) = self.bounds();
        let mut home = Cell::around(self.centre, self.grid_bits());
        let falls_short = home.moved(0, 1).latitudes().end < latitudes.end
            || home.moved(0, -1).latitudes().start > latitudes.start
            || home.moved(1, 0).longitudes().end < longitudes.end
            || home.moved(-1, 0).longitudes().start > longitudes.start;
        if falls_short && home.bits > 1 {
            home = Cell::around(self.centre, home.bits - 1);
        }
        let stays_within = |direction, cell: Range<f64>, area: &Range<f64>| match direction {
            1 => cell.end > area.end,
            -1 => cell.start < area.start,
            _ => false,
        };
        let mut ranges = Vec::with_capacity(AROUND.len());
        for (east, north) in AROUND {
            let is_out_of_reach = stays_within(east, home.longitudes(), &longitudes)
                || stays_within(north, home.latitudes(), &latitudes);
            let scores = home.moved(east, north).scores();
            let is_needless = is_out_of_reach && home.bits > 1;
            if !is_needless && !ranges.contains(&scores) {
                ranges.push(scores);
            }
        }
        ranges
    }

    fn half_width_and_height(&self) -> (f64, f64) {
        match self.shape {
            Shape::Circle { radius } => (radius, radius),
            Shape::Rectangle { width, height } => (width / 2.0, height / 2.0),
        }
    }

    /// The longitudes and latitudes of a box around the area, as wide as its poleward edge needs.
    fn bounds(&self) -> (Range<f64>, Range<f64>) {
        let Point { longitude, latitude } = self.centre;
        let (half_width, half_height) = self.half_width_and_height();
        let up = degrees(half_height / EARTH_RADIUS_METRES);
        let across = degrees(half_width / EARTH_RADIUS_METRES / radians(latitude.abs() + up).cos());
        (longitude - across..longitude + across, latitude - up..latitude + up)
    }

    /// The finest grid whose cells are likely to be larger than the area's reach.
    fn grid_bits(&self) -> u32 {
        let reach = match self.shape {
            Shape::Circle { radius } => radius,
            Shape::Rectangle { width, height } => (width / 2.0).hypot(height / 2.0),
        };
        let doubled = std::iter::successors(Some(reach), |reach| Some(reach * 2.0));
        let doublings = doubled.take(32).take_while(|reach| *reach < HALF_EQUATOR_METRES).count();
        let narrowing = [66.0, 80.0].iter().filter(|at| self.centre.latitude.abs() > **at).count();
        (doublings.saturating_sub(1 + narrowing) as u32).clamp(1, PRECISION)
    }
}

/// A cell of the grid that has `1 << bits` columns and as many rows.
#[derive(Clone, Copy)]
struct Cell {
    column: u32,
    row: u32,
    bits: u32,
}

impl Cell {
    fn around(point: Point, bits: u32) -> Self {
        let column = LONGITUDE.strip(point.longitude, bits);
        Self { column, row: LATITUDE.strip(point.latitude, bits), bits }
    }

    /// The grid wraps around at its edges.
    fn moved(self, east: i32, north: i32) -> Self {
        let step = |strip: u32, by| match by {
            0 => strip,
            _ => strip.wrapping_add_signed(by) % (1 << self.bits),
        };
        Self { column: step(self.column, east), row: step(self.row, north), ..self }
    }

    fn longitudes(self) -> Range<f64> {
        LONGITUDE.span(self.column, self.bits)
    }

    fn latitudes(self) -> Range<f64> {
        LATITUDE.span(self.row, self.bits)
    }

    fn scores(self) -> Range<f64> {
        let (code, finer) =
            (spread(self.column) << 1 | spread(self.row), 2 * (PRECISION - self.bits));
        (code << finer) as f64..((code + 1) << finer) as f64
    }
}

/// The masks of every other run of 1, 2, 4, 8, 16 and 32 bits.
const RUNS: [u64; 6] = {
    const fn every_other(run: u32) -> u64 {
        u64::MAX / ((1 << run) + 1)
    }
    [
        every_other(1),
        every_other(2),
        every_other(4),
        every_other(8),
        every_other(16),
        every_other(32),
    ]
};

/// Moves bit `n` to bit `2 * n`.
fn spread(bits: u32) -> u64 {
    (0..5).rev().fold(u64::from(bits), |bits, level| (bits | bits << (1 << level)) & RUNS[level])
}

/// Moves bit `2 * n` to bit `n`.
fn gather(bits: u64) -> u32 {
    (0..5).fold(bits & RUNS[0], |bits, level| (bits | bits >> (1 << level)) & RUNS[level + 1])
        as u32
}

fn radians(degrees: f64) -> f64 {
    degrees * (PI / 180.0)
}

fn degrees(radians: f64) -> f64 {
    radians / (PI / 180.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::value::testing::seeded;

    #[test]
    fn palermo_and_catania_have_the_digits_that_redis_gives() {
        let score = Point { longitude: 13.361389, latitude: 38.115556 }.score();
        assert_eq!(score, 3479099956230698.0);
        let palermo = Point::from_score(score);
        assert_eq!(palermo, Point { longitude: 13.361389338970184, latitude: 38.1155563954963 });
        assert_eq!(&palermo.geohash(), b"sqc8b49rny0");
        let catania =
            Point::from_score(Point { longitude: 15.087269, latitude: 37.502669 }.score());
        assert_eq!(format!("{:.4}", palermo.metres_to(catania)), "166274.1516");
    }

    #[test]
    fn the_ranges_of_an_area_hold_each_point_inside_it_once() {
        let mut random = seeded();
        let mut within = |limit: f64| (random.f64() * 2.0 - 1.0) * limit;
        for _ in 0..3000 {
            let centre = Point { longitude: within(150.0), latitude: within(60.0) };
            let degrees = 10f64.powf(within(2.5) - 2.0);
            let radius = degrees * 111_000.0;
            let rectangle = Shape::Rectangle { width: 3.0 * radius, height: radius };
            let near = Point {
                longitude: centre.longitude + within(2.0 * degrees),
                latitude: centre.latitude + within(degrees),
            };
            for area in [Shape::Circle { radius }, rectangle].map(|shape| Area { centre, shape }) {
                if area.distance_inside(Point::from_score(near.score())).is_some() {
                    let ranges = area.score_ranges();
                    assert_eq!(ranges.iter().filter(|r| r.contains(&near.score())).count(), 1);
                }
            }
        }
    }
}
