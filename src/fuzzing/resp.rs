use fastrand::Rng;

use super::{Target, pick};
use crate::resp::{Limits, Parser, ProtocolError, Request};

type Outcome = (Vec<Vec<Vec<u8>>>, Option<ProtocolError>);

/// A stream gives the same requests and the same error however it is split into reads, and its
/// requests survive being encoded and read again.
pub const RESP: Target = Target { check, generate };

fn generate(random: &mut Rng) -> Vec<u8> {
    const PIECES: &str = "*1\r\n$4\r\nPING\r\n *2\r\n$3\r\nGET\r\n$0\r\n\r\n *0\r\n *-1\r\n $-1\r\n * $ \r\n \n \
        *2147483647\r\n $536870913\r\n 9223372036854775807 SET\tk\t\"a\\x41\"\r\n 'a\\'b' \"";
    let pieces: String = (0..random.u8(..12)).map(|_| pick(random, PIECES)).collect();
    [&[random.u8(..), random.u8(..)], pieces.as_bytes()].concat()
}

fn check(data: &[u8]) {
    let [settings, stride, stream @ ..] = data else { return };
    let limits = Limits { max_bulk_bytes: 1 << (settings % 32), authenticated: *settings < 128 };
    let whole = read(stream, stream.len(), limits);
    assert_eq!(read(stream, 1, limits), whole);
    assert_eq!(read(stream, usize::from(*stride) + 2, limits), whole);

    let mut encoded = Vec::new();
    for request in &whole.0 {
        encoded.extend(format!("*{}\r\n", request.len()).bytes());
        for word in request {
            encoded.extend([format!("${}\r\n", word.len()).as_bytes(), word, b"\r\n"].concat());
        }
    }
    let roomy = Limits { max_bulk_bytes: stream.len(), authenticated: true };
    assert_eq!(read(&encoded, encoded.len(), roomy), (whole.0, None));
}

/// Parses `stream` as if it arrived `stride` bytes at a time.
fn read(stream: &[u8], stride: usize, limits: Limits) -> Outcome {
    let (mut parser, mut requests) = (Parser::default(), Vec::new());
    let (mut consumed, mut arrived) = (0, 0);
    loop {
        let mut arguments = Vec::new();
        match parser.parse(&stream[consumed..arrived], limits, &mut arguments) {
            Ok(Some(Request::InPlace { wire_bytes })) => {
                requests.push(arguments.into_iter().map(<[u8]>::to_vec).collect());
                consumed += wire_bytes;
            }
            Ok(Some(Request::Inline { wire_bytes, words })) => {
                requests.push(words);
                consumed += wire_bytes;
            }
            Ok(None) if arrived < stream.len() => arrived = stream.len().min(arrived + stride),
            Ok(None) => return (requests, None),
            Err(error) => return (requests, Some(error)),
        }
    }
}
