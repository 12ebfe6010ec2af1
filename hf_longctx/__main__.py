from hf_longctx.cli import main

main()
