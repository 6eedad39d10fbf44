import java.time.Duration;
import org.apache.flink.api.common.accumulators.LongCounter;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.typeinfo.PrimitiveArrayTypeInfo;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.streaming.api.datastream.KeyedStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.co.ProcessJoinFunction;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/**
 * Counts the matches of Flink's interval join, with state on the heap. It is an inner join, so it is spared
 * the negatives. Arguments: broker, impressions, clicks, window in ms.
 */
public class FlinkJoin {
    static final Duration GRACE = Duration.ofSeconds(10);

    public static void main(String[] arguments) throws Exception {
        var flink = StreamExecutionEnvironment.createLocalEnvironment();
        flink.getConfig().enableObjectReuse();
        read(flink, arguments[0], arguments[1])
                .intervalJoin(read(flink, arguments[0], arguments[2]))
                .between(GRACE.negated(), Duration.ofMillis(Long.parseLong(arguments[3])))
                .process(new CountMatches());
        long positives = flink.execute().getAccumulatorResult("positives");
        System.out.printf("{\"positives\": %d}%n", positives);
        Runtime.getRuntime().halt(0);
    }

    static KeyedStream<Tuple2<String, byte[]>, String> read(
            StreamExecutionEnvironment flink, String broker, String topic) {
        var source = KafkaSource.<Tuple2<String, byte[]>>builder()
                .setBootstrapServers(broker)
                .setTopics(topic)
                .setBounded(OffsetsInitializer.latest())
                .setDeserializer(new KeyAndBytes())
                .build();
        return flink.fromSource(source, WatermarkStrategy.forBoundedOutOfOrderness(GRACE), topic)
                .keyBy(event -> event.f0, Types.STRING);
    }

    static class KeyAndBytes implements KafkaRecordDeserializationSchema<Tuple2<String, byte[]>> {
        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<Tuple2<String, byte[]>> out) {
            out.collect(Tuple2.of(new String(record.key()), record.value()));
        }

        @Override
        public TypeInformation<Tuple2<String, byte[]>> getProducedType() {
            return Types.TUPLE(Types.STRING, PrimitiveArrayTypeInfo.BYTE_PRIMITIVE_ARRAY_TYPE_INFO);
        }
    }

    static class CountMatches extends ProcessJoinFunction<Tuple2<String, byte[]>, Tuple2<String, byte[]>, Long> {
        final LongCounter positives = new LongCounter();

        @Override
        public void open(OpenContext context) {
            getRuntimeContext().addAccumulator("positives", positives);
        }

        @Override
        public void processElement(
                Tuple2<String, byte[]> impression, Tuple2<String, byte[]> click, Context context, Collector<Long> out) {
            positives.add(1);
        }
    }
}
