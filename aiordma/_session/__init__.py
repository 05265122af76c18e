"""What the queues and transfers of one connection share: its state, and its way to the link."""
