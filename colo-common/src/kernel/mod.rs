//! Map layouts and arithmetic that the kernel programs share with the agent.
