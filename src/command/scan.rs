//! The cursor and options that `SCAN` shares with `HSCAN`, `SSCAN` and `ZSCAN`.

use crate::{
    base::glob,
    resp::Reply,
    session::{Args, CommandError, args::pattern},
};

pub(super) struct ScanOptions<'a> {
    pub(super) cursor: u64,
    pub(super) count: usize,
    pattern: Option<&'a [u8]>,
}

impl<'a> ScanOptions<'a> {
    pub(super) fn cursor(args: &mut Args<'a>) -> Result<Self, CommandError> {
        // Redis also takes leading spaces and "-0".
        let text = str::from_utf8(args.bytes()?.trim_ascii_start()).ok();
        let cursor = text.and_then(|text| text.parse::<i128>().ok()?.try_into().ok());
        Ok(Self {
            cursor: cursor.ok_or(CommandError::err("invalid cursor"))?,
            count: 10,
            pattern: None,
        })
    }

    /// Reads the options. `other` takes any that only this command has, and says whether it did.
    pub(super) fn options(
        mut self,
        args: &mut Args<'a>,
        mut other: impl FnMut(&mut Args<'a>) -> Result<bool, CommandError>,
    ) -> Result<Self, CommandError> {
        while !args.is_empty() {
            if args.eat("match") {
                self.pattern = Some(pattern(args.bytes()?)?);
            } else if args.eat("count") {
                self.count = args
                    .int()?
                    .try_into()
                    .ok()
                    .filter(|&count| count > 0)
                    .ok_or(CommandError::Syntax)?;
            } else if !other(args)? {
                return Err(if args.eat("novalues") {
                    CommandError::err("NOVALUES option can only be used in HSCAN")
                } else {
                    CommandError::Syntax
                });
            }
        }
        Ok(self)
    }

    pub(super) fn matches(&self, name: &[u8]) -> bool {
        self.pattern.is_none_or(|pattern| glob::matches(pattern, name))
    }

    /// Writes the reply of a collection's scan. `visit` writes the elements, and gives the next
    /// cursor and how many it wrote.
    pub(super) fn write(reply: &mut Reply, visit: impl FnOnce(&mut Reply) -> (u64, usize)) {
        let start = reply.mark();
        let (cursor, written) = visit(reply);
        reply.insert_at(start, |reply| {
            reply.array(2);
            reply.bulk(itoa::Buffer::new().format(cursor));
            reply.array(written);
        });
    }
}
