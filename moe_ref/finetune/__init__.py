"""The work behind ``moe-ref finetune``. TRL runs the loop and computes the loss.

``records`` reads the user's file, and ``samples`` turns each record into tokens and labels, with
the help of ``chat_template``. ``rows`` stores the samples on disk and packs them into rows.
``model`` adds the adapters, ``batches`` chooses the size of a step, and ``trainer`` sets up TRL.
``run_folder`` looks after the checkpoints, and ``run`` calls all of these in order.
"""
