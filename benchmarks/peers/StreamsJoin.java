import java.time.Duration;
import java.util.Properties;
import java.util.UUID;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.LongAdder;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.StreamJoined;
import org.apache.kafka.streams.processor.PunctuationType;
import org.apache.kafka.streams.processor.api.FixedKeyProcessor;
import org.apache.kafka.streams.processor.api.FixedKeyProcessorContext;
import org.apache.kafka.streams.processor.api.FixedKeyRecord;

/** Counts the labels of a Kafka Streams left join. Arguments: broker, impressions, clicks, window in ms, events. */
public class StreamsJoin {
    public static void main(String[] arguments) throws InterruptedException {
        var grace = Duration.ofSeconds(10);
        var window = JoinWindows.ofTimeDifferenceAndGrace(Duration.ofMillis(Long.parseLong(arguments[3])), grace)
                .before(grace);
        var unlabelled = new CountDownLatch(Integer.parseInt(arguments[4]));
        var positives = new LongAdder();

        var bytes = Serdes.ByteArray();
        // RocksDB, the default: the in-memory window stores took three times as long.
        var stores = StreamJoined.with(bytes, bytes, bytes).withLoggingDisabled();
        var builder = new StreamsBuilder();
        var impressions = builder.stream(arguments[1], Consumed.with(bytes, bytes));
        var clicks = builder.stream(arguments[2], Consumed.with(bytes, bytes))
                .processValues(() -> new RepeatLastClick(arguments[2]));
        impressions.leftJoin(clicks, (impression, click) -> click != null, window, stores).foreach((id, clicked) -> {
            positives.add(clicked ? 1 : 0);
            unlabelled.countDown();
        });

        var settings = new Properties();
        settings.put("application.id", "bench-" + UUID.randomUUID());
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("state.dir", "state");
        settings.put("num.stream.threads", Runtime.getRuntime().availableProcessors());
        var streams = new KafkaStreams(builder.build(), settings);
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        streams.start();
        unlabelled.await();
        System.out.printf("{\"positives\": %d}%n", positives.sum());
        Runtime.getRuntime().halt(0);
    }

    /** Negatives come out only as a record arrives, so the last would never come without more traffic. */
    static class RepeatLastClick implements FixedKeyProcessor<byte[], byte[], byte[]> {
        final String closingPrefix; // the keys of the clicks that end the topic and match nothing
        FixedKeyProcessorContext<byte[], byte[]> context;
        FixedKeyRecord<byte[], byte[]> last;

        RepeatLastClick(String closingPrefix) {
            this.closingPrefix = closingPrefix;
        }

        @Override
        public void init(FixedKeyProcessorContext<byte[], byte[]> context) {
            this.context = context;
            context.schedule(Duration.ofMillis(50), PunctuationType.WALL_CLOCK_TIME, now -> {
                if (last != null && new String(last.key()).startsWith(closingPrefix)) {
                    context.forward(last);
                }
            });
        }

        @Override
        public void process(FixedKeyRecord<byte[], byte[]> click) {
            last = click;
            context.forward(click);
        }
    }
}
