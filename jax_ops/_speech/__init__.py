"""The code that the CTC and transducer operators share."""
