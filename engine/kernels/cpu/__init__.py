"""The tuned CPU path: kernel calls are recorded into a tape, which compiled code plays on a team of threads."""
