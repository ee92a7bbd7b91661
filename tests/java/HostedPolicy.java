import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Restricts the topics of some namespaces, as a hosted Kafka does. */
public class HostedPolicy implements CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        request.configs().forEach((name, value) -> {
            // Confluent Cloud's documented limits.
            boolean beyondLimits = switch (name) {
                case "segment.bytes" -> Long.parseLong(value) < 52428800;
                case "segment.ms" -> Long.parseLong(value) < 600000;
                case "max.message.bytes" -> Long.parseLong(value) > 8388608;
                case "min.cleanable.dirty.ratio", "unclean.leader.election.enable" -> true;
                default -> false;
            };
            if (beyondLimits && request.topic().startsWith("hosted")) {
                throw new PolicyViolationException("Config property '" + name + "' is not allowed.");
            }
            if (beyondLimits && request.topic().startsWith("terse")) {
                throw new PolicyViolationException("No.");
            }
            if (name.equals("retention.ms") && request.topic().startsWith("forgetful")) {
                throw new PolicyViolationException("retention.ms may be a week at most.");
            }
        });
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
