"""Message queues: encoding items, sending them within credit, and receiving them in order."""
