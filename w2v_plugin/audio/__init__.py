"""Any recording as samples."""
