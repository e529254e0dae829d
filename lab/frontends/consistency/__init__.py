"""One model of token ids against itself: in a batch, padded, packed, cached and cut short."""
