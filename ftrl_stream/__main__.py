from ftrl_stream.cli import main

main(prog_name="ftrl-stream")
