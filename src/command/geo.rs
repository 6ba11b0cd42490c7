//! Commands on places, which are members of a sorted set scored by where they are.

use std::ops::ControlFlow;

use smallvec::SmallVec;

use super::{
    sorted_set,
    sorted_set::{AddOptions, Scored},
};
use crate::{
    base::number::parse_float,
    engine::{EventClass, Tx},
    resp::Reply,
    session::{
        Access, Acl, Args, Arity::*, Command, CommandError, Family, Keys, Outcome, row::Positions,
    },
    value::{
        SortedSet,
        geo::{Area, Point, Shape},
    },
};

#[rustfmt::skip]
pub(super) static FAMILY: Family = Family::new("geo", Acl::GEO, &[
    Command::new("geoadd", AtLeast(5), geoadd).key(Access::Update).grows()
        .docs("3.2.0", "O(log members) a place", "key [NX|XX] [CH] longitude latitude member [longitude latitude member ...]", "Adds or moves places."),
    Command::new("geopos", AtLeast(2), geopos).key(Access::Read).reads()
        .docs("3.2.0", "O(1) a place", "key [member [member ...]]", "Returns the longitude and latitude of places."),
    Command::new("geohash", AtLeast(2), geohash).key(Access::Read).reads()
        .docs("3.2.0", "O(1) a place", "key [member [member ...]]", "Returns the standard geohashes of places."),
    Command::new("geodist", AtLeast(4), geodist).key(Access::Read).reads()
        .docs("3.2.0", "O(1)", "key member1 member2 [M|KM|FT|MI]", "Measures the distance between two places."),
    Command::new("geosearch", AtLeast(7), |tx, args, reply| search(tx, args, reply, Dialect::Search)).key(Access::Read).reads()
        .docs("6.2.0", SEARCH_COST, "key <FROMMEMBER member|FROMLONLAT longitude latitude> <BYRADIUS radius <M|KM|FT|MI>|BYBOX width height <M|KM|FT|MI>> [ASC|DESC] [COUNT count [ANY]] [WITHCOORD] [WITHDIST] [WITHHASH]", "Finds the places in a circle or a box."),
    Command::new("geosearchstore", AtLeast(8), |tx, args, reply| search(tx, args, reply, Dialect::SearchStore)).key(Access::Overwrite).keys(Keys::At(2), Access::Read).grows()
        .docs("6.2.0", SEARCH_COST, "destination source <FROMMEMBER member|FROMLONLAT longitude latitude> <BYRADIUS radius <M|KM|FT|MI>|BYBOX width height <M|KM|FT|MI>> [ASC|DESC] [COUNT count [ANY]] [STOREDIST]", "Stores the places in a circle or a box."),
    Command::new("georadius", AtLeast(6), radius::<false, true>).key(Access::Read).keys(Keys::Find(find_destination::<6>), Access::Overwrite).grows()
        .docs("3.2.0", SEARCH_COST, "key longitude latitude radius <M|KM|FT|MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC|DESC] [STORE key|STOREDIST key]", "Finds or stores the places around a point."),
    Command::new("georadius_ro", AtLeast(6), radius::<false, false>).key(Access::Read).reads()
        .docs("3.2.10", SEARCH_COST, "key longitude latitude radius <M|KM|FT|MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC|DESC]", "Finds the places around a point."),
    Command::new("georadiusbymember", AtLeast(5), radius::<true, true>).key(Access::Read).keys(Keys::Find(find_destination::<5>), Access::Overwrite).grows()
        .docs("3.2.0", SEARCH_COST, "key member radius <M|KM|FT|MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC|DESC] [STORE key|STOREDIST key]", "Finds or stores the places around another."),
    Command::new("georadiusbymember_ro", AtLeast(5), radius::<true, false>).key(Access::Read).reads()
        .docs("3.2.10", SEARCH_COST, "key member radius <M|KM|FT|MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC|DESC]", "Finds the places around another."),
]);

const SEARCH_COST: &str = "O(log members + places nearby)";

/// The key after the last `STORE` or `STOREDIST`, among the words from `OPTIONS` on.
fn find_destination<const OPTIONS: usize>(words: &[&[u8]], out: &mut Positions) {
    let (mut at, mut found) = (OPTIONS, None);
    while at + 1 < words.len() {
        if [&b"store"[..], b"storedist"].iter().any(|name| words[at].eq_ignore_ascii_case(name)) {
            at += 1;
            found = Some(at);
        }
        at += 1;
    }
    out.extend(found);
}

fn parse_point(args: &mut Args<'_>) -> Result<Point, CommandError> {
    let point @ Point { longitude, latitude } =
        Point { longitude: args.float()?, latitude: args.float()? };
    let message = || format!("invalid longitude,latitude pair {longitude:.6},{latitude:.6}");
    point.is_on_the_map().then_some(point).ok_or_else(|| CommandError::err(message()))
}

/// The metres in a unit.
fn parse_unit(args: &mut Args<'_>) -> Result<f64, CommandError> {
    let unit = args.choice(&[("m", 1.0), ("km", 1000.0), ("ft", 0.3048), ("mi", 1609.34)]);
    unit.ok_or(CommandError::err("unsupported unit provided. please use M, KM, FT, MI"))
}

fn parse_length(args: &mut Args<'_>, name: &str) -> Result<f64, CommandError> {
    parse_float(args.bytes()?).ok_or_else(|| CommandError::err(format!("need numeric {name}")))
}

fn parse_circle(args: &mut Args<'_>) -> Result<(Shape, f64), CommandError> {
    let radius = parse_length(args, "radius")?;
    if radius < 0.0 {
        return Err(CommandError::err("radius cannot be negative"));
    }
    parse_unit(args).map(|unit| (Shape::Circle { radius: radius * unit }, unit))
}

fn parse_box(args: &mut Args<'_>) -> Result<(Shape, f64), CommandError> {
    let (width, height) = (parse_length(args, "width")?, parse_length(args, "height")?);
    if width < 0.0 || height < 0.0 {
        return Err(CommandError::err("height or width cannot be negative"));
    }
    let unit = parse_unit(args)?;
    Ok((Shape::Rectangle { width: width * unit, height: height * unit }, unit))
}

fn locate(places: Option<&SortedSet>, member: &[u8]) -> Option<Point> {
    places?.score(member).map(Point::from_score)
}

fn reply_point(reply: &mut Reply, point: Point) {
    reply.array(2);
    reply.double(point.longitude);
    reply.double(point.latitude);
}

/// With four decimals.
fn reply_distance(reply: &mut Reply, distance: f64) {
    let scaled = (distance * 10_000.0).round_ties_even() as u64;
    reply.bulk(format!("{}.{:04}", scaled / 10_000, scaled % 10_000));
}

fn geoadd(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, options) = (args.key()?, AddOptions::parse(&mut args, AddOptions::FOR_PLACES));
    if args.is_empty()
        || !args.len().is_multiple_of(3)
        || options.contains(AddOptions::NX | AddOptions::XX)
    {
        return Err(CommandError::Syntax);
    }
    let mut places = SmallVec::<[_; 4]>::new();
    while !args.is_empty() {
        places.push((parse_point(&mut args)?.score(), args.bytes()?));
    }
    sorted_set::add(tx, key, options, &places, reply)
}

fn geopos(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let places = tx.read(args.key()?)?;
    reply.array(args.len());
    for member in args.rest() {
        match locate(places, member) {
            Some(point) => reply_point(reply, point),
            None => reply.null_array(),
        }
    }
    Ok(())
}

fn geohash(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let places = tx.read(args.key()?)?;
    reply.array(args.len());
    args.rest()
        .iter()
        .for_each(|name| reply.bulk_or_null(locate(places, name).map(Point::geohash)));
    Ok(())
}

fn geodist(tx: &mut Tx, mut args: Args, reply: &mut Reply) -> Outcome {
    let (key, from, to) = (args.key()?, args.bytes()?, args.bytes()?);
    let unit = if args.len() == 1 { parse_unit(&mut args)? } else { 1.0 };
    args.end()?;
    let places = tx.read(key)?;
    match locate(places, from).zip(locate(places, to)) {
        Some((from, to)) => reply_distance(reply, from.metres_to(to) / unit),
        None => reply.null(),
    }
    Ok(())
}

/// How a search is written.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    Search,
    SearchStore,
    Radius { by_member: bool, may_store: bool },
}

#[derive(Default)]
struct Query<'a> {
    /// With whether a member gave it.
    centre: Option<(Point, bool)>,
    /// With the metres in the unit that it was given in.
    shape: Option<(Shape, f64)>,
    descending: Option<bool>,
    count: Option<usize>,
    /// Stops at the first `count` places found, which need not be the nearest.
    any: bool,
    with_distance: bool,
    with_hash: bool,
    with_point: bool,
    destination: Option<&'a [u8]>,
    stores_distance: bool,
}

impl<'a> Query<'a> {
    /// Without a key any centre will do, since nothing will be found.
    fn centre_on(&mut self, places: Option<&SortedSet>, member: &[u8]) -> Outcome {
        let centre = if places.is_some() { locate(places, member) } else { Some(Point::default()) };
        let unknown = CommandError::err("could not decode requested zset member");
        self.centre = Some((centre.ok_or(unknown)?, true));
        Ok(())
    }

    fn take_option(
        &mut self,
        args: &mut Args<'a>,
        dialect: Dialect,
        places: Option<&SortedSet>,
    ) -> Outcome {
        let is_search = matches!(dialect, Dialect::Search | Dialect::SearchStore);
        let offers =
            |values: usize, conflicts: bool| is_search && args.len() > values && !conflicts;
        let by_member = self.centre.map(|(_, by_member)| by_member);
        let by_radius = self.shape.map(|(shape, _)| matches!(shape, Shape::Circle { .. }));
        let from_member = offers(1, by_member == Some(false));
        let from_point = offers(2, by_member == Some(true));
        let (circle, rectangle) =
            (offers(2, by_radius == Some(false)), offers(3, by_radius == Some(true)));
        if args.eat("withdist") {
            self.with_distance = true;
        } else if args.eat("withhash") {
            self.with_hash = true;
        } else if args.eat("withcoord") {
            self.with_point = true;
        } else if args.eat("any") {
            self.any = true;
        } else if let Some(descending) = args.choice(&[("asc", false), ("desc", true)]) {
            self.descending = Some(descending);
        } else if args.eat("count") {
            let count @ 1.. = args.int()? else {
                return Err(CommandError::err("COUNT must be > 0"));
            };
            self.count = Some(count as usize);
        } else if let Dialect::Radius { may_store: true, .. } = dialect
            && let Some(distance) = args.choice(&[("store", false), ("storedist", true)])
        {
            (self.destination, self.stores_distance) = (Some(args.key()?), distance);
        } else if dialect == Dialect::SearchStore && args.eat("storedist") {
            self.stores_distance = true;
        } else if from_member && args.eat("frommember") {
            self.centre_on(places, args.bytes()?)?;
        } else if from_point && args.eat("fromlonlat") {
            self.centre = Some((parse_point(args)?, false));
        } else if circle && args.eat("byradius") {
            self.shape = Some(parse_circle(args)?);
        } else if rectangle && args.eat("bybox") {
            self.shape = Some(parse_box(args)?);
        } else {
            return Err(CommandError::Syntax);
        }
        Ok(())
    }

    fn extras(&self) -> usize {
        [self.with_distance, self.with_hash, self.with_point].map(usize::from).iter().sum()
    }

    /// The area to search and its unit, if the options go together.
    fn area(&self, command: &str) -> Result<(Area, f64), CommandError> {
        let refuse = |message: String| Err(CommandError::err(message));
        let command = || command.to_uppercase();
        if self.destination.is_some() && self.extras() > 0 {
            let is_search = command() == "GEOSEARCHSTORE";
            let what = if is_search { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            return refuse(format!(
                "{what} is not compatible with WITHDIST, WITHHASH and WITHCOORD options"
            ));
        }
        let needs =
            |what| refuse(format!("exactly one of {what} can be specified for {}", command()));
        let Some((centre, _)) = self.centre else { return needs("FROMMEMBER or FROMLONLAT") };
        let Some((shape, unit)) = self.shape else { return needs("BYRADIUS and BYBOX") };
        if self.any && self.count.is_none() {
            return refuse("the ANY argument requires COUNT argument".into());
        }
        Ok((Area { centre, shape }, unit))
    }

    /// The places in `area`, each with its metres from the centre.
    fn run(&self, places: &SortedSet, area: Area) -> Vec<(Scored, f64)> {
        let count = self.count.unwrap_or(usize::MAX);
        let mut found = Vec::new();
        let _ = area.score_ranges().into_iter().try_for_each(|scores| {
            let [start, end] = [scores.start, scores.end].map(|s| places.count_scores(|at| at < s));
            places.try_for_each(start..end, false, |member, score| {
                let metres = area.distance_inside(Point::from_score(score));
                found.extend(metres.map(|metres| (Scored::new(member, score), metres)));
                let has_enough = self.any && found.len() == count;
                if has_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })
        });
        if let Some(descending) =
            self.descending.or(self.count.filter(|_| !self.any).map(|_| false))
        {
            let order = |(_, a): &(Scored, f64), (_, b): &(Scored, f64)| {
                if descending { b.total_cmp(a) } else { a.total_cmp(b) }
            };
            if count < found.len() {
                found.select_nth_unstable_by(count, order);
                found.truncate(count);
            }
            found.sort_by(order);
        }
        found
    }
}

fn radius<const BY_MEMBER: bool, const MAY_STORE: bool>(
    tx: &mut Tx,
    args: Args,
    reply: &mut Reply,
) -> Outcome {
    search(tx, args, reply, Dialect::Radius { by_member: BY_MEMBER, may_store: MAY_STORE })
}

fn search(tx: &mut Tx, mut args: Args, reply: &mut Reply, dialect: Dialect) -> Outcome {
    let destination = (dialect == Dialect::SearchStore).then(|| args.key()).transpose()?;
    let mut query = Query { destination, ..Query::default() };
    let places = tx.read(args.key()?)?;
    if let Dialect::Radius { by_member, .. } = dialect {
        if by_member {
            query.centre_on(places, args.bytes()?)?;
        } else {
            query.centre = Some((parse_point(&mut args)?, false));
        }
        query.shape = Some(if by_member && places.is_none() {
            args.take(2)?;
            (Shape::Circle { radius: 0.0 }, 1.0)
        } else {
            parse_circle(&mut args)?
        });
    }
    while !args.is_empty() {
        query.take_option(&mut args, dialect, places)?;
    }
    let (area, unit) = query.area(args.command())?;
    let found = places.map(|places| query.run(places, area)).unwrap_or_default();

    if let Some(destination) = query.destination {
        let rescore = |(place, metres): (Scored, f64)| match query.stores_distance {
            true => Scored { score: metres / unit, ..place },
            false => place,
        };
        let name =
            if dialect == Dialect::SearchStore { "geosearchstore" } else { "georadiusstore" };
        let set = sorted_set::collect(found.into_iter().map(rescore).collect());
        return sorted_set::store(tx, destination, set, EventClass::SortedSet.event(name), reply);
    }
    reply.array(found.len());
    for (Scored { member, score }, metres) in found {
        if query.extras() > 0 {
            reply.array(1 + query.extras());
        }
        reply.bulk(&*member);
        if query.with_distance {
            reply_distance(reply, metres / unit);
        }
        if query.with_hash {
            reply.int(score as i64);
        }
        if query.with_point {
            reply_point(reply, Point::from_score(score));
        }
    }
    Ok(())
}
