"""One module for each way of laying out a corpus. `recognise` chooses among them."""
