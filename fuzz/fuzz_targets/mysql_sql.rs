#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| leasepool::mysql_fuzzing::sql(input));
