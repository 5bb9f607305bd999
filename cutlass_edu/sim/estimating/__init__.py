"""Estimating a launch's time on an H100. `model` calls these in turn.

========================= ==========================================================================
`sampling`                Runs a few threads of one block, each alone, with long loops cut short.
`lanes`, `steps`          Line their logs up into the steps of a few warps, and price each step.
`last_block`              Finds work that only the last block to arrive does.
`caches`                  Works out which loads L1, L2 and DRAM serve.
`sass`                    Finds the loops of the compiled kernel, if there is a compiler.
`machine_code`, `merging` Correct the instruction counts from them.
`pacing`                  Times one warp through them, by the registers that each line needs.
`replay`                  Plays the steps against the units of one SM, which gives a block's time.
`waves`                   Shares each SM among its resident blocks, which gives the launch's time.
========================= ==========================================================================
"""
