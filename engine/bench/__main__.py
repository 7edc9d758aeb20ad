from engine.bench.command import bubble

bubble(prog_name="python -m engine.bench")
