"""Any recording as samples. `reading` has the entry points."""
