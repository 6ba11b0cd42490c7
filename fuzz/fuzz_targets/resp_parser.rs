#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| seawall::fuzzing::resp_parser(data));
