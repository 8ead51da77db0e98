"""From a split to batches: shapes, packing, collation, loading and the feature cache."""
