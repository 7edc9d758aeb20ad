"""Slots, the tick, and the timeline of busy and idle time."""
