//! Header blocks decode as another decoder reads them.
#![no_main]

use cri_janitor::proxy::http2::Decoder;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let (mut ours, mut theirs, mut rest) = (Decoder::default(), loona_hpack::Decoder::new(), data);
    theirs.set_max_allowed_table_size(4096);
    while let Some((length, after)) = rest.split_first() {
        let block;
        (block, rest) = after.split_at(after.len().min((*length).into()));
        let decoded = ours.decode(block, usize::MAX);
        // The other is stricter about padding and about where a table's size may change.
        let Ok(expected) = theirs.decode(block) else { return };
        let (headers, _) = decoded.expect("a valid block is refused");
        assert!(headers.iter().eq(expected.iter().map(|(name, value)| (&name[..], &value[..]))));
    }
});
