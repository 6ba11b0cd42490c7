//! What the tests of the collections share.

use fastrand::Rng;

/// A generator whose seed a failing test shows.
pub(crate) fn seeded() -> Rng {
    let seed = fastrand::u64(..);
    println!("seed {seed}");
    Rng::with_seed(seed)
}

/// An element from every size class of the packed form, with repeats.
pub(crate) fn element(random: &mut Rng) -> Vec<u8> {
    match random.u8(..8) {
        0 | 1 => random.i64(-3..200).to_string().into(),
        2 => (random.choice([i64::MIN, i64::MAX]).unwrap() >> random.u8(..64)).to_string().into(),
        3 => random.choice(["", "-0", "01", "+1", "9223372036854775808"]).unwrap().into(),
        4 => vec![random.u8(254..); random.choice([118, 119, 126, 127, 128, 300]).unwrap()],
        _ => format!("member:{}", random.u8(..100)).into(),
    }
}
