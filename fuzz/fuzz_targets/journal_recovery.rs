#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let folder = tempfile::tempdir().expect("a temporary folder");
    seawall::fuzzing::journal_recovery(data, folder.path());
});
