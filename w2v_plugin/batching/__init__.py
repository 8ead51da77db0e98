"""From a split to batches: shapes, packing, augmentation, collation and the loader."""
