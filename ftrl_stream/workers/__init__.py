"""Scale-out workers, which read and hash impressions for one learner."""
