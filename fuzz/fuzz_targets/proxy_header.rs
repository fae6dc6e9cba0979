#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| leasepool::frontend_fuzzing::proxy_header(input));
