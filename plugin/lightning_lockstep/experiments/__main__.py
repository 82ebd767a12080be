from lightning_lockstep.experiments.app import main

if __name__ == "__main__":
    main()
