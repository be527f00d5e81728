"""Graph, scheduler, events and task context: no I/O, no clock, standard library only."""
