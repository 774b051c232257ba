//! A message of netfilter's log, with a packet that a workload has sent.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Some(syn) = sandboxd_fuzz::syn::Syn::of_log_message(data) {
        let [sent, reset] = [syn.repeated(), syn.reset()];
        assert_eq!((&sent[12..16], &sent[20..22]), (&reset[16..20], &reset[22..24]), "a reset goes to the sender");
    }
});
